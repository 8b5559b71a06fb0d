// The first half of both segment patterns: find each segment, and where it goes.
#pragma once

#include "cuda/scan.cuh"

namespace jf {

struct Segments {
  i64 count;
  const i64* froms;
  const i64* starts;  // the rows before each, and then all rows
  const i64* copied;  // if segments are padded: how many of its rows each takes from the source
};

template <bool kPads = false, class Step>
Segments measure_segments(Device& device, const Step& step, i64 count, i64 /* reach */) {
  i64* const froms = device.scratch<i64>(count);
  i64* const starts = device.scratch<i64>(saturating_add(count, 1));
  i64* const copied = kPads ? device.scratch<i64>(count) : nullptr;
  constexpr Keeps kKeeps = kPads ? Keeps::Padding : Keeps::Froms;
  run_scan<kKeeps>(device, Checks::Yes, step, count, starts, froms, copied);
  return {count, froms, starts, copied};
}

inline i64 wait_for_total(Device& device, const Segments&) { return device.wait(); }

}  // namespace jf
