// The first half of both segment patterns: find each segment, and how long all of them are.
#pragma once

#include "cpu/scan.h"

namespace jf {

template <class T>
struct Segment {
  T from, length;
};

struct Segments {
  static constexpr i64 kChunk = 256;

  i64 count;
  // Exactly one of these is set. The narrow form halves the memory that is written and read again.
  const Segment<uint32_t>* narrow;
  const Segment<i64>* wide;
  // The rows before each chunk of segments, and then all rows.
  const i64* chunk_starts;
  // If segments are padded: how many of its rows each takes from the source.
  const i64* copied;

  i64 chunks() const { return ceil_div(count, kChunk); }
  i64 total() const { return chunk_starts[chunks()]; }
};

// No start and no length is above `reach`.
template <bool kPads = false, class Step>
Segments measure_segments(Device& device, const Step& step, i64 count, i64 reach) {
  Call& call = device.call;
  const i64 chunks = ceil_div(count, Segments::kChunk);
  auto* const narrow = reach <= UINT32_MAX ? call.host_array<Segment<uint32_t>>(count) : nullptr;
  auto* const wide = narrow ? nullptr : call.host_array<Segment<i64>>(count);
  i64* const copied = kPads ? call.host_array<i64>(count) : nullptr;
  i64* const starts = call.host_array<i64>(chunks + 1);
  device.run(device.tasks_for(saturating_mul(count, 48)), [&](const Task& task) {
    for (i64 chunk = task.first(chunks), last = task.last(chunks); chunk < last; ++chunk) {
      LengthSum rows;
      const auto note = [&rows, narrow, wide, copied](const Step& local, i64 index, auto& values) {
        if (narrow) {
          narrow[index] = {uint32_t(values.from), uint32_t(values.length)};
        } else {
          wide[index] = {values.from, values.length};
        }
        if constexpr (kPads) copied[index] = values.copied;
        local.store(index, values);
        rows.add(values.length);
      };
      const i64 first = chunk * Segments::kChunk, end = min(first + Segments::kChunk, count);
      if (!for_each_computed(step, task.failure, first, end, note)) return;
      starts[chunk + 1] = rows.saturated();
    }
  });
  starts[0] = 0;
  for (i64 chunk = 0; chunk < chunks; ++chunk) {
    starts[chunk + 1] = saturating_add(starts[chunk], starts[chunk + 1]);
  }
  device.check_total(step, starts[chunks]);
  return {count, narrow, wide, starts, copied};
}

inline i64 wait_for_total(Device&, const Segments& segments) { return segments.total(); }

}  // namespace jf
