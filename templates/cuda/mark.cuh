// mark: a bit for each iteration, which is its `length` of 0 or 1. A warp's vote is half a word.
#pragma once

#include "cuda/device.cuh"

namespace jf {

template <class Step>
JF_KERNEL mark_kernel(Faults faults, const __grid_constant__ Step step, i64 count, unsigned* halves,
                      i64 bits) {
  if (faults.earlier()) return;
  faults = validated(faults, step);
  const auto hoisted = count ? lift_for_block(step) : typename Step::Hoisted{};
  for (i64 index = thread_index(); index < bits; index += grid_threads()) {
    typename Step::Values values;
    const bool passed = index < count && computed(faults, index, step, hoisted, values, index);
    if (passed) step.store(index, values);
    const unsigned vote = __ballot_sync(kAllLanes, passed && values.length);
    if (lane_index() == 0) halves[index / kWarp] = vote;
  }
}

template <class Step>
void mark(Device& device, const Step& step, i64 count, const Tensor& marks) {
  const i64 bits = marks.rows * 64;
  device.launch(Checks::Yes, mark_kernel<Step>, device.blocks_for(bits), step, count,
                marks.as<unsigned>(), bits);
}

}  // namespace jf
