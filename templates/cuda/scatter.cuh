// scatter: iteration i writes the element that it names, and no two name the same.
#pragma once

#include "cuda/device.cuh"

namespace jf {

// First each place goes to the lowest iteration that names it. Then that one writes it, and any
// other is a repeat. There are as many iterations as places, so without a repeat all are written.
template <class Step>
JF_KERNEL scatter_kernel(Faults faults, const __grid_constant__ Step step, i64 count,
                         Atomic* owners, bool claiming) {
  if (faults.earlier()) return;
  const auto lifted = lift_for_block(step);
  for (i64 index = thread_index(); index < count; index += grid_threads()) {
    typename Step::Values values;
    if (!computed(faults, index, step, lifted, values, index)) return;
    if (claiming) {
      atomicMin(owners + values.at, Atomic(index));
    } else if (owners[values.at] == Atomic(index)) {
      step.store(values.at, values);
    } else {
      Lane lane;
      step.report_repeat(lane, lifted, index, values);
      return faults.report(index, lane.failure);
    }
  }
}

template <class Step>
void scatter(Device& device, const Step& step, i64 count) {
  if (count == 0) return;
  Atomic* const owners = device.scratch<Atomic>(count);
  device.fill(owners, 0xff, count * sizeof(Atomic));
  for (const bool claiming : {true, false}) {
    device.launch(Checks::Yes, scatter_kernel<Step>, device.blocks_for(count), step, count, owners,
                  claiming);
  }
}

}  // namespace jf
