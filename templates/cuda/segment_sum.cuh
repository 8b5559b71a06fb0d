// segment_sum: a run of source rows is added up into one row of the target.
#pragma once

#include "cuda/segments.cuh"

namespace jf {

void sum_segments(Device& device, const Segments& segments, const Move& move, int overflow);

template <class Step>
void segment_sum(Device& device, const Step& step, i64 count, const Move& move, int overflow) {
  sum_segments(device, measure_segments(device, step, count, INT64_MAX), move, overflow);
}

}  // namespace jf
