// segment_reduce: sums, minima and maxima of each segment's terms give one element per segment.
#pragma once

#include "cpu/reduce.h"

namespace jf {

template <class Step>
struct StepReducer {
  using Sums = typename Step::Sums;
  static constexpr bool kVectorizes = false;

  Step step;
  typename Step::Lifted lifted;
  const i64* starts;

  JF_INLINE bool add(Failure& failure, Sums& sums, i64 segment, i64, i64 first, i64 last) const {
    Lane<> lane{failure};
    for (const i64 start = starts[segment]; first < last; ++first) {
      typename Step::Values values;
      if (!step.compute(lane, lifted, segment, start + first, first, values)) return false;
      sums.accumulate(values);
    }
    return true;
  }

  JF_INLINE bool finish(Failure& failure, const Sums& sums, i64 segment, i64) const {
    Lane<> lane{failure};
    typename Step::Values values;
    if (!step.complete(lane, lifted, segment, sums, values)) return false;
    step.store(segment, values);
    return true;
  }
};

template <class Step>
void segment_reduce(Device& device, const Step& step, const Ragged& ragged) {
  if (ragged.segments == 0) return;
  const StepReducer<Step> reducer{step, step.lift(0), ragged.starts};
  Reduction(device, reducer, {ragged, 16, 48}, 1).run();
}

}  // namespace jf
