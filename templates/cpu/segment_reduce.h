// segment_reduce: sums, minima and maxima of each segment's terms give one element per segment.
#pragma once

#include "cpu/reduce.h"

namespace jf {

template <class Step>
struct StepReducer {
  using Sums = typename Step::Sums;
  static constexpr bool kVectorizes = false;

  Step step;
  typename Step::Hoisted hoisted;
  const i64* starts;

  JF_INLINE bool add(Failure& failure, Sums& sums, i64 segment, i64, i64 first, i64 last) const {
    Context<> context{failure};
    for (const i64 start = starts[segment]; first < last; ++first) {
      typename Step::Values values;
      if (!step.compute(context, hoisted, segment, start + first, first, values)) return false;
      sums.accumulate(values);
    }
    return true;
  }

  JF_INLINE bool finish(Failure& failure, const Sums& sums, i64 segment, i64) const {
    Context<> context{failure};
    typename Step::Values values;
    if (!step.complete(context, hoisted, segment, sums, values)) return false;
    step.store(segment, values);
    return true;
  }
};

template <class Step>
void segment_reduce(Device& device, const Step& step, const Ragged& ragged) {
  if (ragged.segments == 0) return;
  const StepReducer<Step> reducer{step, step.hoist(0), ragged.starts};
  Reduction(device, reducer, {ragged, 16, 48}, 1).run();
}

}  // namespace jf
