// What both reducing patterns share. There are no atomics, so results are reproducible to the bit.
//
// A first launch reduces each aligned chunk of elements that lies inside one segment, which spreads
// a giant segment over the device. The second reduces each segment from those and its other
// elements.
//
// A Reducer has a type Sums with merge(), a prepare() that gives the block's State, and
//   bool add(Context&, const State&, Sums&, segment, column, element)
//   bool finish(Context&, const State&, const Sums&, segment, column)
#pragma once

#include "cuda/device.cuh"
#include "include/ragged.h"

namespace jf {

struct ReduceJob {
  static constexpr i64 kChunk = 512;
  static constexpr i64 kAlone = 32;  // with more items than this, a lane asks its warp for help
  static constexpr i64 kWide = 8;    // unless so many columns make neighbouring lanes coalesce

  Ragged ragged;  // `elements` is an upper bound
  i64 columns, units;
  int lanes;  // that take a unit each
  void* partials;
  bool of_chunks;
};

// Items [0, head) are elements from `first` on, the next `chunks` are partial sums, and the rest
// are elements again.
struct ReduceUnit {
  i64 segment = -1, column = 0, first = 0, head = 0, chunks = 0, items = 0;

  JF_DEVICE ReduceUnit(const ReduceJob& job, i64 unit) {
    constexpr i64 kChunk = ReduceJob::kChunk;
    if (unit >= job.units) return;
    const i64* const starts = job.ragged.starts;
    const i64 index = job.columns == 1 ? unit : unit / job.columns;
    column = unit - index * job.columns;
    if (job.of_chunks) {
      first = index * kChunk;
      const i64 found = last_at_most(starts, 0, job.ragged.segments - 1, first);
      if (starts[found + 1] >= first + kChunk) segment = found, head = items = kChunk;
      return;
    }
    segment = index;
    first = starts[index];
    const i64 last = starts[index + 1], first_chunk = (first + kChunk - 1) / kChunk;
    chunks = max<i64>(last / kChunk - first_chunk, 0);
    items = last - first - chunks * (kChunk - 1);
    head = chunks ? first_chunk * kChunk - first : items;
  }
};

template <class Sums>
JF_DEVICE Sums from_lane(const Sums& sums, int lane) {
  uint32_t words[sizeof(Sums) / 4];
  memcpy(words, &sums, sizeof(Sums));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
  Sums result;
  memcpy(static_cast<void*>(&result), words, sizeof(Sums));
  return result;
}

// A failure's position counts elements and finished segments alike, in the order of the CPU.
template <class Reducer>
JF_KERNEL reduce_kernel(Faults faults, const __grid_constant__ Reducer reducer, ReduceJob job) {
  using Sums = typename Reducer::Sums;
  if (faults.earlier()) return;
  const auto state = reducer.prepare();
  Sums* const partials = static_cast<Sums*>(job.partials);
  const auto reduce = [&](const ReduceUnit& unit, i64 item, int step) {
    Sums sums;
    for (; item < unit.items; item += step) {
      if (below(item - unit.head, unit.chunks)) {
        const i64 chunk = (unit.first + unit.head) / ReduceJob::kChunk + item - unit.head;
        sums.merge(partials[chunk * job.columns + unit.column]);
        continue;
      }
      const i64 element =
          unit.first + item + (item < unit.head ? 0 : unit.chunks * (ReduceJob::kChunk - 1));
      Context context;
      if (reducer.add(context, state, sums, unit.segment, unit.column, element)) continue;
      faults.report(element + unit.segment, context.failure);
      break;
    }
    return sums;
  };
  const i64 warps = grid_threads() / kWarp;
  for (i64 base = warp_index() * job.lanes; base < job.units; base += warps * job.lanes) {
    const ReduceUnit own(job, lane_index() < job.lanes ? base + lane_index() : job.units);
    const bool alone = own.items <= ReduceJob::kAlone || job.columns >= ReduceJob::kWide;
    Sums sums = reduce(own, alone ? 0 : own.items, 1);
    for (unsigned asking = __ballot_sync(kAllLanes, !alone); asking; asking &= asking - 1) {
      const int owner = __ffs(asking) - 1;
      Sums shared = reduce(ReduceUnit(job, base + owner), lane_index(), kWarp);
#pragma unroll 1
      for (int distance = 1; distance < kWarp; distance *= 2)
        shared.merge(from_lane(shared, lane_index() ^ distance));
      if (lane_index() == owner) sums = shared;
    }
    if (own.segment < 0) continue;
    Context context;
    if (job.of_chunks) {
      partials[base + lane_index()] = sums;
    } else if (!reducer.finish(context, state, sums, own.segment, own.column)) {
      faults.report(job.ragged.starts[own.segment + 1] + own.segment, context.failure);
    }
  }
}

template <class Reducer>
void reduce(Device& device, const Reducer& reducer, const Ragged& ragged, i64 columns) {
  if (ragged.segments == 0 || columns == 0) return;
  // Where every unit would ask for help, each gets a warp to itself.
  const auto launch = [&](i64 count, i64 mean_items, void* partials, bool of_chunks) {
    const int lanes = columns < ReduceJob::kWide && mean_items > ReduceJob::kAlone ? 1 : kWarp;
    const ReduceJob job{ragged, columns, count * columns, lanes, partials, of_chunks};
    device.launch(Checks::Yes, reduce_kernel<Reducer>,
                  device.blocks_for(job.units * (kWarp / lanes)), reducer, job);
  };
  const i64 chunks = ragged.elements / ReduceJob::kChunk;
  void* const partials = device.scratch<typename Reducer::Sums>(chunks * columns);
  if (chunks) {
    launch(chunks, ReduceJob::kChunk, partials, true);
    device.continue_launch();
  }
  launch(ragged.segments, ragged.elements / ragged.segments, partials, false);
}

}  // namespace jf
