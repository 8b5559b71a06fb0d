// Lets each warp of a launch learn what all warps before it have found, as a scan must.
//
// As in CUB's single-pass scan, a block publishes its total in one word, which is its own flag: so
// no fence is needed. Blocks are numbered in the order in which they start, so a block waits only
// for ones that are running or done.
#pragma once

#include "cuda/device.cuh"

namespace jf {

class Relay {
 public:
  static constexpr int kMostBlocks = kThreads;  // a thread reads the total of each earlier block

  // The memory for a launch that relays so many values. A lone block needs none.
  static Atomic* words_for(Device& device, int blocks, int values) {
    return blocks == 1 ? nullptr : device.blank(1 + blocks * values, 6 * kMostBlocks);
  }

  // All threads of the block call this, and before().
  JF_DEVICE explicit Relay(Atomic* words) : words_(words) {
    JF_SHARED(ticket, int);
    if (!words) return;
    if (threadIdx.x == 0) ticket = int(atomicAdd(words, Atomic{1}) + 1);
    __syncthreads();
    block_ = ticket;
  }

  // In place of warp_index().
  JF_DEVICE i64 warp() const { return block_ * kWarps + warp_in_block(); }

  JF_DEVICE bool is_last_thread() const {
    return block_ == int(gridDim.x) - 1 && threadIdx.x == kThreads - 1;
  }

  // Combines the `value` of every thread in the earlier warps. None is negative.
  template <int kTurn, class Combine>
  JF_DEVICE i64 before(i64 value, Combine combine) const {
    struct Totals {
      i64 own[kWarps], of_earlier_blocks[kWarps];
    };
    JF_SHARED(totals, Totals);
    value = warp_total(value, combine);
    if (lane_index() == 0) totals.own[warp_in_block()] = value;
    __syncthreads();
    i64 found = 0;
    for (int warp = 0; warp < warp_in_block(); ++warp) found = combine(found, totals.own[warp]);
    if (!words_) return found;

    Atomic* const published = words_ + 1 + kTurn * gridDim.x;
    if (threadIdx.x == kThreads - 1) {
      platform::store_relaxed(published + block_, Atomic(combine(found, value)));
    }
    __syncwarp();  // so that the total is out before any lane of its warp waits
    Atomic theirs = int(threadIdx.x) < block_ ? kBlank : 0;
    while (theirs == kBlank) theirs = platform::load_relaxed(published + threadIdx.x);
    const i64 earlier = warp_total(i64(theirs), combine);
    if (lane_index() == 0) totals.of_earlier_blocks[warp_in_block()] = earlier;
    __syncthreads();
    for (const i64 total : totals.of_earlier_blocks) found = combine(found, total);
    return found;
  }

 private:
  Atomic* words_;
  int block_ = 0;
};

}  // namespace jf
