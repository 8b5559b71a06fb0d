// The first half of both segment patterns: find each segment, and where it goes.
#pragma once

#include "cuda/scan.cuh"

namespace jf {

struct Segments {
  i64 count;
  const i64* froms;
  const i64* starts;  // the rows before each, and then all rows
};

template <class Step>
Segments measure_segments(Device& device, const Step& step, i64 count, i64 /* reach */) {
  i64* const froms = device.scratch<i64>(count);
  i64* const starts = device.scratch<i64>(saturating_add(count, 1));
  run_scan<true>(device, Checks::Yes, step, count, starts, froms);
  return {count, froms, starts};
}

inline i64 wait_for_total(Device& device, const Segments&) { return device.wait(); }

}  // namespace jf
