// segment_reduce: sums, minima and maxima of each segment's terms give one element per segment.
#pragma once

#include "cuda/reduce.cuh"

namespace jf {

template <class Step>
struct StepReducer {
  using Sums = typename Step::Sums;
  using State = typename Step::Hoisted;

  Step step;
  const i64* starts;

  JF_DEVICE State prepare() const { return lift_for_block(step); }

  JF_DEVICE bool add(Context& context, const State& hoisted, Sums& sums, i64 segment, i64,
                     i64 element) const {
    typename Step::Values values;
    if (!step.compute(context, hoisted, segment, element, element - starts[segment], values))
      return false;
    sums.accumulate(values);
    return true;
  }

  JF_DEVICE bool finish(Context& context, const State& hoisted, const Sums& sums, i64 segment,
                        i64) const {
    typename Step::Values values;
    if (!step.complete(context, hoisted, segment, sums, values)) return false;
    step.store(segment, values);
    return true;
  }
};

template <class Step>
void segment_reduce(Device& device, const Step& step, const Ragged& ragged) {
  reduce(device, StepReducer<Step>{step, ragged.starts}, ragged, 1);
}

}  // namespace jf
