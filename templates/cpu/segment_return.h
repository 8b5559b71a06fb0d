// segment_return: rows go back to runs that follow each other in the target. All others are zeros.
#pragma once

#include "cpu/segments.h"

namespace jf {

// Fails with `disorder` at the first run that starts before an earlier one ends. An empty run is
// moved to the end of the one before it, so that the runs can be searched.
void put_in_order(Device& device, const Segments& runs, int disorder);

template <bool kPads = false, class Step>
Segments measure_in_order(Device& device, const Step& step, i64 count, i64 reach, i64 /* rows */,
                          int disorder) {
  const Segments runs = measure_segments<kPads>(device, step, count, reach);
  put_in_order(device, runs, disorder);
  return runs;
}

// `forward` took the runs out of its source, which now gets them back from its target. If that
// `repeats`, it has one row for each run.
void return_segments(Device& device, const Segments& runs, const Move& forward, bool repeats);

}  // namespace jf
