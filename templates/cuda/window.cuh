// The segments that a warp's next items lie in, staged in shared memory. A lane then finds an item's
// segment with no load from global memory.
#pragma once

#include "cuda/warp.cuh"

namespace jf {

// A slot has a segment that is not empty, and what the kernel has noted of it.
template <class Note, int kSlots>
struct Slots {
  static_assert(kSlots >= 2 * kWarp);

  int ends[kSlots];  // from the window's first item
  i64 segments[kSlots];
  Note notes[kSlots];
};

template <class Note, int kSlots>
JF_DEVICE Slots<Note, kSlots>& slots_of_warp() {
  struct All {
    Slots<Note, kSlots> by_warp[kWarps];
  };
  JF_SHARED(all, All);
  return all.by_warp[warp_in_block()];
}

// Starts that count rows, for items of which a row has several.
struct ItemStarts {
  const i64* rows;
  i64 items_per_row;

  JF_INLINE i64 operator[](i64 segment) const { return rows[segment] * items_per_row; }
};

template <class Table, class Note, int kSlots>
class Window {
 public:
  // For items before `last`. The last of the `count` segments has no end.
  JF_DEVICE Window(const Table& starts, i64 count, i64 last)
      : slots_(slots_of_warp<Note, kSlots>()), starts_(starts), count_(count), last_(last) {}

  // Moves on to item `first`, which is not past the end that it last returned, and returns the new
  // end. That is `last`, or more than kSlots - 32 items further. All lanes call it.
  template <class Describe>
  JF_DEVICE i64 stage(i64 first, Describe describe) {
    if (first != reach_) {
      next_ = first < reach_ ? segment(slot_of(first)) : warp_search(starts_, count_ - 1, first);
    }
    __syncwarp();
    first_ = first;
    size_ = 0;
    do {
      const i64 own = next_ + lane_index(), end = own + 1 < count_ ? starts_[own + 1] : INT64_MAX;
      const i64 lower = __shfl_up_sync(kAllLanes, end, 1);
      const i64 start = lane_index() ? lower : starts_[own];
      const bool is_needed = start < min(end, last_);
      const unsigned needed = __ballot_sync(kAllLanes, is_needed);
      if (is_needed) {
        const int slot = size_ + lanes_before(needed);
        slots_.ends[slot] = int(min<i64>(end - first, INT32_MAX));
        slots_.segments[slot] = own;
        slots_.notes[slot] = describe(own, start);
      }
      size_ += __popc(needed);
      reach_ = __shfl_sync(kAllLanes, end, kWarp - 1);
      next_ = needed ? next_ + kWarp : warp_search(starts_, count_ - 1, reach_);
    } while (reach_ < last_ && size_ + kWarp <= kSlots);
    __syncwarp();
    return min(min(reach_, last_), first + kLongest);
  }

  JF_DEVICE int slot_of(i64 item) const {
    const int at = int(item - first_);
    int slot = 0;
    for (int size = size_; size > 1;) {
      const int half = size / 2;
      slot += slots_.ends[slot + half - 1] <= at ? half : 0;
      size -= half;
    }
    return slot;
  }

  // How many of its items are from `item` on. It is exact if that is below 2^30.
  JF_DEVICE int left(int slot, i64 item) const { return slots_.ends[slot] - int(item - first_); }
  JF_DEVICE i64 segment(int slot) const { return slots_.segments[slot]; }
  JF_DEVICE const Note& note(int slot) const { return slots_.notes[slot]; }

 private:
  static constexpr i64 kLongest = 1 << 30;

  Slots<Note, kSlots>& slots_;
  const Table starts_;
  const i64 count_, last_;
  i64 first_ = 0, reach_ = -1, next_ = 0;  // `next_` is the segment that starts at `reach_`
  int size_ = 0;
};

}  // namespace jf
