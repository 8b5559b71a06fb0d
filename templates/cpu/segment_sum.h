// segment_sum: a run of source rows is added up into one row of the target.
#pragma once

#include "cpu/scan.h"
#include "include/ragged.h"

namespace jf {

void sum_segments(Device& device, const Ragged& ragged, const i64* froms, const Move& move,
                  int overflow);

template <class Step>
void segment_sum(Device& device, const Step& step, i64 count, const Move& move, int overflow) {
  i64* const starts = device.call.host_array<i64>(saturating_add(count, 1));
  i64* const froms = device.call.host_array<i64>(count);
  run_scan(device, step, count, starts,
           [froms](i64 index, auto& values) { froms[index] = values.from; });
  sum_segments(device, {starts, count, starts[count]}, froms, move, overflow);
}

}  // namespace jf
