// scatter: iteration i writes the element that it names, and no two name the same.
#pragma once

#include "cuda/device.cuh"

namespace jf {

// Each place keeps the lowest iteration that has named it. Of two that meet there the higher is a
// repeat, and in any order the lowest two meet. There are as many iterations as places, so without
// a repeat all are written. Repeats rank after all other failures, as on the CPU.
template <class Step>
JF_KERNEL scatter_kernel(Faults faults, const __grid_constant__ Step step, i64 count,
                         Atomic* owners) {
  if (faults.earlier()) return;
  const auto hoisted = lift_for_block(step);
  for (i64 index = thread_index(); index < count; index += grid_threads()) {
    typename Step::Values values;
    if (!computed(faults, index, step, hoisted, values, index)) return;
    const Atomic other = atomicMin(owners + values.at, Atomic(index));
    if (other == kBlank) {
      step.store(values.at, values);
    } else {
      const i64 repeat = max(index, i64(other));
      Context context;
      step.report_repeat(context, hoisted, repeat, values);
      faults.report(count + repeat, context.failure);
    }
  }
}

template <class Step>
void scatter(Device& device, const Step& step, i64 count) {
  if (count == 0) return;
  device.launch(Checks::Yes, scatter_kernel<Step>, device.blocks_for(count), step, count,
                device.blank(count));
}

}  // namespace jf
