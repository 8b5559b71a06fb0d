// segment_return: rows go back to runs that follow each other in the target. All others are zeros.
#pragma once

#include "cpu/segments.h"

namespace jf {

// A step whose empty runs lie where the one before them ends, so that the runs can be searched. It
// is copied for each chunk, and so knows only the runs of that.
template <bool kPads, class Step>
struct InOrder : Step {
  bool* disordered;
  mutable i64 end = 0;

  template <class Context>
  JF_INLINE bool compute(Context& context, const typename Step::Hoisted& hoisted, i64 index,
                         typename Step::Values& run) const {
    if (!Step::compute(context, hoisted, index, run)) return false;
    i64 rows = run.length;
    if constexpr (kPads) rows = run.copied;
    run.from = end + ((run.from - end) & -i64(rows != 0));  // a branch could not be foreseen
    if (run.from < end) __atomic_store_n(disordered, true, __ATOMIC_RELAXED);
    end = run.from + rows;
    return true;
  }
};

// Does the same across chunks. Fails with `disorder` at the first run that starts before an
// earlier one ends.
void join_chunks(Device& device, const Segments& runs, bool disordered, int disorder);

template <bool kPads = false, class Step>
Segments measure_in_order(Device& device, const Step& step, i64 count, i64 reach, i64 /* rows */,
                          int disorder) {
  bool disordered = false;
  const InOrder<kPads, Step> ordering{step, &disordered};
  const Segments runs = measure_segments<kPads>(device, ordering, count, reach);
  join_chunks(device, runs, disordered, disorder);
  return runs;
}

// `forward` took the runs out of its source, which now gets them back from its target. If that
// `repeats`, it has one row for each run.
void return_segments(Device& device, const Segments& runs, const Move& forward, bool repeats);

}  // namespace jf
