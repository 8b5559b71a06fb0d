// map: iteration i writes element i.
#pragma once

#include "cuda/device.cuh"

namespace jf {

template <class Step>
JF_KERNEL map_kernel(Faults faults, const __grid_constant__ Step step, i64 count) {
  if (faults.earlier()) return;
  faults = validated(faults, step);
  const auto hoisted = lift_for_block(step);
  for (i64 index = thread_index(); index < count; index += grid_threads()) {
    typename Step::Values values;
    if (!computed(faults, index, step, hoisted, values, index)) return;
    step.store(index, values);
  }
}

template <class Step>
void map(Device& device, const Step& step, i64 count) {
  if (count) device.launch(Checks::Yes, map_kernel<Step>, device.blocks_for(count), step, count);
}

}  // namespace jf
