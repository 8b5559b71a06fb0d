// How work is spread over warps, and what the lanes of one warp do together.
#pragma once

#include "cuda/platform.cuh"
#include "include/tensor.h"

namespace jf {

JF_DEVICE int lane_index() { return threadIdx.x % kWarp; }
JF_DEVICE int warp_in_block() { return threadIdx.x / kWarp; }
JF_DEVICE i64 warp_index() { return i64(blockIdx.x) * kWarps + warp_in_block(); }
JF_DEVICE i64 thread_index() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
JF_DEVICE i64 grid_threads() { return i64(gridDim.x) * kThreads; }

// Each warp takes one run of consecutive items. It searches once for where its run starts, and
// then only steps forward.
struct Spread {
  i64 items, per_warp;

  i64 warps() const { return ceil_div(items, per_warp); }
  int blocks() const { return int(max<i64>(ceil_div(warps(), kWarps), 1)); }

  JF_DEVICE i64 first(i64 warp = warp_index()) const { return min(warp * per_warp, items); }
  JF_DEVICE i64 last(i64 warp = warp_index()) const { return min(first(warp) + per_warp, items); }
};

// Two ways to combine values that are not negative.
struct Added {
  JF_DEVICE i64 operator()(i64 a, i64 b) const { return saturating_add(a, b); }
};

struct Greater {
  JF_DEVICE i64 operator()(i64 a, i64 b) const { return max(a, b); }
};

// Over this lane and those below it.
template <class Combine>
JF_DEVICE i64 warp_prefix(i64 value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const i64 lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(value, lower);
  }
  return value;
}

template <class Combine>
JF_DEVICE i64 warp_total(i64 value, Combine combine) {
  return __shfl_sync(kAllLanes, warp_prefix(value, combine), kWarp - 1);
}

// How many of the lanes in `mask` are below this one.
JF_DEVICE int lanes_before(unsigned mask) { return __popc(mask & ((1u << lane_index()) - 1)); }

// As last_at_most from position 0, for a key that all lanes share: 32 probes a round.
template <class Table>
JF_DEVICE i64 warp_search(const Table& table, i64 high, i64 key) {
  i64 low = 0;
  for (i64 size = high + 1; size > 1;) {
    const i64 step = (size + kWarp - 1) / kWarp, offset = lane_index() * step;
    const bool reached = offset < size && table[low + offset] <= key;
    const i64 skipped = (__popc(__ballot_sync(kAllLanes, reached)) - 1) * step;
    low += skipped;
    size = min(step, size - skipped);
  }
  return low;
}

// As last_at_most, in time that grows with the distance of the answer from `low`.
template <class Table>
JF_DEVICE i64 gallop(const Table& table, i64 low, i64 high, i64 key) {
  i64 step = 1;
  for (; step <= high - low && table[low + step] <= key; step *= 2) low += step;
  return last_at_most(table, low, min(low + step - 1, high), key);
}

// Follows a lane through the runs that some starts describe. The elements asked for never fall.
template <class Table>
struct Follower {
  const Table& starts;
  i64 last, index, end;

  JF_DEVICE Follower(const Table& table, i64 count, i64 warp_start)
      : starts(table),
        last(count - 1),
        index(warp_search(table, last, warp_start)),
        end(table[index + 1]) {}

  JF_DEVICE i64 find(i64 element) {
    if (element >= end) end = starts[(index = gallop(starts, index + 1, last, element)) + 1];
    return index;
  }
};

// The widest access, of up to 16 bytes, that suits all of these addresses and sizes.
template <class... Values>
JF_INLINE int word_bytes(Values... values) {
  const u64 bits = (u64(values) | ... | 16);
  return int(bits & -bits);
}

// Calls `use` with a value of the type that is `bytes` wide.
template <class Use>
JF_DEVICE void with_word(int bytes, Use use) {
  if (bytes == 16) return use(uint4{});
  if (bytes == 8) return use(uint64_t{});
  if (bytes == 4) return use(uint32_t{});
  if (bytes == 2) return use(uint16_t{});
  use(uint8_t{});
}

// Values that one instruction moves: a single one, or 16 bytes of them.
template <class T, int kCount>
struct Pack {
  T items[kCount];

  JF_DEVICE void load(const T* from) {
    if constexpr (kCount == 1) {
      items[0] = *from;
    } else {
      const uint4 vector = *reinterpret_cast<const uint4*>(from);
      memcpy(static_cast<void*>(items), &vector, sizeof(items));
    }
  }

  JF_DEVICE void store(T* to) const {
    if constexpr (kCount == 1) {
      *to = items[0];
    } else {
      uint4 vector;
      memcpy(static_cast<void*>(&vector), items, sizeof(items));
      *reinterpret_cast<uint4*>(to) = vector;
    }
  }
};

}  // namespace jf
