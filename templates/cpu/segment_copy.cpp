#include "cpu/segment_copy.h"

namespace jf {
namespace {

constexpr i64 kSegmentCost = 96;  // finding a segment takes as long as copying this many bytes
constexpr i64 kLookAhead = 24;    // segments; enough to cover a miss to memory
constexpr i64 kNearBytes = 256 << 10;  // a source that is no larger is likely in the cache

// A point in the output: `skipped` rows into `segment`, which is output row `row`.
struct Cut {
  i64 segment, skipped, row;
};

// Where `cost` of the work is done. It may be inside a segment, so a giant one is shared too.
template <class T>
Cut cut_at(const Segments& all, const Segment<T>* segments, i64 row_bytes, i64 cost) {
  struct Costs {
    const i64* rows;
    i64 row_bytes;
    i64 operator[](i64 chunk) const {
      return rows[chunk] * row_bytes + chunk * Segments::kChunk * kSegmentCost;
    }
  } const costs{all.chunk_starts, row_bytes};
  const i64 chunk = last_at_most(costs, 0, all.chunks() - 1, cost);
  i64 segment = chunk * Segments::kChunk, row = all.chunk_starts[chunk];
  for (cost -= costs[chunk]; segment < all.count; ++segment) {
    const i64 length = segments[segment].length;
    if (cost < length * row_bytes) return {segment, cost / row_bytes, row + cost / row_bytes};
    cost = max<i64>(cost - length * row_bytes - kSegmentCost, 0);
    row += length;
  }
  return {all.count, 0, row};
}

// Copies whole segments [first, last) to `to`, and may write up to `limit`.
//
// Most segments take kSteps blocks whatever their length, so no branch depends on it. A step past
// a segment's end repeats its first block, which touches no further line. A last block overruns:
// that is safe inside the source, and inside the task's own output, which later segments overwrite.
template <int kBlock, int kSteps, class T>
JF_INLINE char* copy_short(const Segment<T>* segments, i64 first, i64 last, const Tensor& source,
                           char* to, const char* limit) {
  const char* const data = source.data;
  const i64 row_bytes = source.row_bytes();
  const char* const source_end = data + source.rows * row_bytes;
  const i64 last_prefetch = source_end - data > kNearBytes ? last - kLookAhead : 0;
  for (i64 index = first; index < last; ++index) {
    if (index < last_prefetch) {
      const Segment<T> ahead = segments[index + kLookAhead];
      const char* const next = data + ahead.from * row_bytes;
      const i64 next_end = min<i64>(ahead.length * row_bytes, kBlock * kSteps);
      for (int offset = 0; offset < kBlock * kSteps + 64; offset += 64) {
        __builtin_prefetch(next + min<i64>(offset, next_end));
      }
    }

    const char* const from = data + segments[index].from * row_bytes;
    const i64 bytes = segments[index].length * row_bytes, room = bytes + kBlock;
    if (__builtin_expect(room <= limit - to && room <= source_end - from && bytes <= 2048, true)) {
      copy_block<kBlock>(to, from);
      for (int step = 1; step < kSteps; ++step) {
        const i64 offset = step * kBlock & -i64(step * kBlock < bytes);
        copy_block<kBlock>(to + offset, from + offset);
      }
      for (i64 offset = kBlock * kSteps; offset < bytes; offset += kBlock) {
        copy_block<kBlock>(to + offset, from + offset);
      }
    } else if (bytes) {
      memcpy(to, from, bytes);
    }
    to += bytes;
  }
  return to;
}

// Copies chunks of segments that each have one row or none, as those of a filter do, while there
// are such. Every segment writes a row, which the next overwrites if it had none.
template <class Row, class T>
char* copy_single_rows(const Segment<T>* segments, i64& first, i64 last, const Tensor& source,
                       char* to, const char* limit) {
  constexpr i64 kChunk = Segments::kChunk;
  const char* const data = source.data;
  const i64 last_row = source.rows - 1;
  for (; last - first >= kChunk + kLookAhead && limit - to >= i64(kChunk * sizeof(Row));
       first += kChunk) {
    const Segment<T>* const chunk = segments + first;
    T lengths = 0;
    for (i64 k = 0; k < kChunk; ++k) lengths |= chunk[k].length;
    if (lengths > 1) break;
    for (i64 k = 0; k < kChunk; ++k) {
      __builtin_prefetch(data + chunk[k + kLookAhead].from * sizeof(Row));
      memcpy(to, data + min<i64>(chunk[k].from, last_row) * sizeof(Row), sizeof(Row));
      to += chunk[k].length * sizeof(Row);
    }
  }
  return to;
}

template <class T>
void copy_between(const Segment<T>* segments, Cut begin, Cut end, const Move& move) {
  const i64 row_bytes = move.source.row_bytes();
  char* to = move.target.data + begin.row * row_bytes;
  char* const limit = move.target.data + end.row * row_bytes;
  if (to == limit) return;
  const auto copy_rows = [&](i64 segment, i64 first, i64 last) {
    const i64 bytes = (last - first) * row_bytes;
    memcpy(to, move.source.data + (segments[segment].from + first) * row_bytes, bytes);
    to += bytes;
  };
  if (begin.segment == end.segment) return copy_rows(begin.segment, begin.skipped, end.skipped);
  copy_rows(begin.segment, begin.skipped, segments[begin.segment].length);

  const i64 usual = 2 * (limit - to) / (end.segment - begin.segment);  // twice the mean
  to = with_isa([&](auto isa) {
    constexpr int kWide = decltype(isa)::kBytes;
    i64 first = begin.segment + 1;
    const i64 last = end.segment;
    if (row_bytes == 8) to = copy_single_rows<u64>(segments, first, last, move.source, to, limit);
    if (row_bytes == 4) to = copy_single_rows<float>(segments, first, last, move.source, to, limit);
    if (usual <= 20) return copy_short<16, 1>(segments, first, last, move.source, to, limit);
    if (usual <= 40) return copy_short<32, 1>(segments, first, last, move.source, to, limit);
    if (usual <= 128)
      return copy_short<kWide, 128 / kWide>(segments, first, last, move.source, to, limit);
    if (usual <= 168 && kWide <= 32)
      return copy_short<kWide, 160 / kWide>(segments, first, last, move.source, to, limit);
    return copy_short<kWide, 192 / kWide>(segments, first, last, move.source, to, limit);
  });
  if (end.skipped) copy_rows(end.segment, 0, end.skipped);
}

// Copies and fills in whole blocks, which overrun as those of copy_short do.
void pad_between(const Segments& all, Cut begin, Cut end, const Move& move, const Fill& fill) {
  const i64 row_bytes = move.source.row_bytes();
  const char *const data = move.source.data, *const source_end =
                                                 data + move.source.rows * row_bytes;
  char* const limit = move.target.data + end.row * row_bytes;
  with_isa([=, segments = all.wide, copied = all.copied, target = move.target.data](auto isa) {
    constexpr int kBlock = decltype(isa)::kBytes;
    char block[kBlock], *to = target + begin.row * row_bytes;
    for (int at = 0; at < kBlock; at += 16) memcpy(block + at, fill.bytes, 16);
    for (i64 segment = begin.segment, skipped = begin.skipped; to < limit; ++segment, skipped = 0) {
      const i64 room = min((segments[segment].length - skipped) * row_bytes, limit - to);
      const i64 bytes = min(max<i64>(copied[segment] - skipped, 0) * row_bytes, room);
      const char* const from = data + (segments[segment].from + (bytes ? skipped : 0)) * row_bytes;
      if (room + kBlock <= limit - to && bytes + kBlock <= source_end - from) {
        for (i64 at = 0; at < bytes; at += kBlock) copy_block<kBlock>(to + at, from + at);
        for (i64 at = bytes; at < room; at += kBlock) copy_block<kBlock>(to + at, block);
      } else {
        if (bytes) memcpy(to, from, bytes);
        i64 at = bytes;
        for (; at + kBlock <= room; at += kBlock) copy_block<kBlock>(to + at, block);
        memcpy(to + at, block, room - at);
      }
      to += room;
    }
  });
}

template <class T>
void copy_all(Device& device, const Segments& all, const Segment<T>* segments,
              std::initializer_list<Move> moves, const Fill* fills) {
  i64 row_bytes = 0;
  for (const Move& move : moves) row_bytes += move.target.present ? move.source.row_bytes() : 0;
  if (row_bytes == 0) return;
  const i64 cost = all.total() * row_bytes + all.count * kSegmentCost;
  device.run(device.tasks_for(cost), [&](const Task& task) {
    Cut begin{0, 0, 0}, end{all.count, 0, all.total()};
    if (task.index > 0) begin = cut_at(all, segments, row_bytes, task.first(cost));
    if (task.index + 1 < task.count) end = cut_at(all, segments, row_bytes, task.last(cost));
    for (const Move& move : moves) {
      if (!move.target.present) continue;
      if (all.copied) {
        pad_between(all, begin, end, move, fills[&move - moves.begin()]);
      } else {
        copy_between(segments, begin, end, move);
      }
    }
  });
}

}  // namespace

void copy_segments(Device& device, const Segments& segments, std::initializer_list<Move> moves,
                   Number fill) {
  Fill fills[kMaxMoves];
  for (const Move& move : moves) {
    if (!segments.copied || !move.target.present) continue;
    fills[&move - moves.begin()] = device.call.fill_of(move.target.dtype, fill);
  }
  if (segments.total() == 0) return;
  if (segments.narrow) return copy_all(device, segments, segments.narrow, moves, fills);
  copy_all(device, segments, segments.wide, moves, fills);
}

}  // namespace jf
