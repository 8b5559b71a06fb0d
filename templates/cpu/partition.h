// partition: a stable sort into buckets, in two passes. The first counts what each task sends to
// each bucket; the second gives every task a cursor per bucket and writes through them.
//
// The step's own loops are here. They run over flat tiles of elements, with no branch at the end of
// a segment; partition.cpp cuts the tiles and does the rest.
#pragma once

#include "cpu/device.h"
#include "include/partition.h"

namespace jf {

// Elements of one group, in one block of segments.
struct Tile {
  static constexpr i64 kSize = IntegerTile::kSize;

  i64 group, first, size, buckets;
  i64 first_segment;
  const i64* starts;         // of the block's segments
  const uint16_t* segments;  // each element's segment in the block; in the first pass only if asked
  i64* cursors;              // by bucket; the first pass counts in them
  i64* counts;               // [bucket * counts_stride + segment in the block]
  i64 counts_stride;
  i64 ahead;   // how many bytes past an element's destination are prefetched
  i64* found;  // for each element: its bucket in the first pass, its destination in the second
  bool needs_buckets;  // or else the first pass need not fill `found`

  IntegerTile integers() const { return {first, size, {first_segment, segments, starts}}; }
};

using TilePass = bool (*)(const void* step, const Tile& tile, Failure& failure);

struct TilePasses {
  const void* step;
  TilePass count, place;
  bool count_needs_segments;
};

// True if the counts equal `expected`, in which case they are not written.
bool run_partition(Device& device, const TilePasses& passes, const Partition& partition,
                   std::initializer_list<Move> moves, const Tensor& expected);

// Runs the scalar loop that is compiled for the group's mode and for this processor.
template <class Step, class Loop, int... kModes>
bool run_scalar(const Step& step, const typename Step::Hoisted& hoisted, const Tile& tile,
                Failure& failure, Modes<kModes...>, Loop loop) {
  bool passed = false;
  const auto run_in = [&](auto mode) {
    if constexpr (sizeof...(kModes) > 1) {
      if (hoisted.mode != mode) return false;
    }
    passed = with_isa([&](auto isa) {
      return loop(Context<decltype(isa), decltype(mode)::value>{failure}, step, hoisted, tile);
    });
    return true;
  };
  (run_in(std::integral_constant<int, kModes>{}) || ...);
  return passed;
}

// The loops take their operands by value, so that no store can alias them.
template <class Step>
bool count_tile(const void* shared, const Tile& tile, Failure& failure) {
  const Step& step = *static_cast<const Step*>(shared);
  const auto hoisted = step.hoist(tile.group);
  if constexpr (kHasTiles<Step>) {
    IntegerTile integers = tile.integers();
    typename Step::Columns columns;
    if (tile.size >= IntegerTile::kFewest &&
        step.classify_tile(integers, hoisted, tile.group, columns)) {
      integers.tally(columns.bucket, tile.cursors, tile.buckets);
      for (i64 k = 0, size = tile.size * tile.needs_buckets; k < size; ++k) tile.found[k] = columns.bucket[k];
      return true;
    }
  }
  const auto loop = [](auto context, const Step step, const typename Step::Hoisted hoisted,
                       const Tile tile) {
    for (i64 k = 0; k < tile.size; ++k) {
      const i64 element = tile.first + k;
      const i64 segment = Step::classify_needs_segment ? tile.segments[k] : 0;
      const i64 position = Step::classify_needs_segment ? element - tile.starts[segment] : 0;
      typename Step::Values values;
      if (!step.classify(context, hoisted, tile.group, tile.first_segment + segment, element,
                         position, values)) {
        return false;
      }
      ++tile.cursors[values.bucket];
      if (tile.needs_buckets) tile.found[k] = values.bucket;
    }
    return true;
  };
  return run_scalar(step, hoisted, tile, failure, typename Step::Modes{}, loop);
}

template <class Step>
JF_INLINE void place(const Step& step, const Tile& tile, i64 k, const typename Step::Values& values) {
  const i64 destination = tile.cursors[values.bucket]++;
  ++tile.counts[values.bucket * tile.counts_stride + tile.segments[k]];
  step.store(destination, values);
  // Each bucket of each result is a stream of its own: more than the hardware follows.
  step.for_written([&](const auto& array) {
    array.visit([&](auto* data) { prefetch_to_write(data + destination, tile.ahead); });
  });
  tile.found[k] = destination;
}

template <class Step>
[[gnu::noinline]] void place_columns(const Step& shared, const Tile& original,
                                     const typename Step::Columns& found) {
  const Step step = shared;
  const Tile tile = original;
  const typename Step::Columns columns = found;
  for (i64 k = 0; k < tile.size; ++k) place(step, tile, k, columns[k]);
}

template <class Step>
bool place_tile(const void* shared, const Tile& tile, Failure& failure) {
  const Step& step = *static_cast<const Step*>(shared);
  const auto hoisted = step.hoist(tile.group);
  if constexpr (kHasTiles<Step>) {
    IntegerTile integers = tile.integers();
    typename Step::Columns columns;
    if (tile.size >= IntegerTile::kFewest &&
        step.compute_tile(integers, hoisted, tile.group, columns)) {
      return place_columns(step, tile, columns), true;
    }
  }
  const auto loop = [](auto context, const Step step, const typename Step::Hoisted hoisted,
                       const Tile tile) {
    for (i64 k = 0; k < tile.size; ++k) {
      const i64 element = tile.first + k, segment = tile.segments[k];
      const i64 position = element - tile.starts[segment];
      typename Step::Values values;
      if (!step.compute(context, hoisted, tile.group, tile.first_segment + segment, element,
                        position, values)) {
        return false;
      }
      place(step, tile, k, values);
    }
    return true;
  };
  return run_scalar(step, hoisted, tile, failure, typename Step::Modes{}, loop);
}

template <class Step>
bool partition_and_compare(Device& device, const Step& step, const Partition& operands,
                           std::initializer_list<Move> moves, const Tensor& expected) {
  const TilePasses passes{&step, count_tile<Step>, place_tile<Step>, Step::classify_needs_segment};
  return run_partition(device, passes, operands, moves, expected);
}

template <class Step>
void partition(Device& device, const Step& step, const Partition& operands,
               std::initializer_list<Move> moves) {
  partition_and_compare(device, step, operands, moves, Tensor{});
}

}  // namespace jf
