// Finds data races. Each byte remembers its latest read, write and atomic in this launch; a new
// access races with one of another kind, or with a write, unless a barrier lies between the two.
#pragma once

#include "emulator/state.h"

namespace emulator {

// One record can stand for unordered accesses by several lanes of a warp, or by several warps.
enum class Who : uint16_t { Nobody, Thread, Warp, Block };

// A new access is made `by` the running thread alone, or by its whole warp.
struct Record {
  uint32_t time;
  uint16_t thread;
  Who who;

  bool in_own_warp() const { return who != Who::Block && thread / 32 == running->thread / 32; }

  // Nothing orders two blocks of one launch.
  bool comes_before_now(Who by) const {
    if (who == Who::Nobody) return true;
    if (time < running->block_began) return false;
    if (time < running->block_synced) return true;
    if (by == Who::Thread && who == Who::Thread && thread == running->thread) return true;
    return in_own_warp() && time < running->warp_synced;
  }

  void add_now(Who by) {
    if (who != Who::Nobody && time < running->block_began) return;
    who = comes_before_now(by) ? by : in_own_warp() ? Who::Warp : Who::Block;
    time = running->now;
    thread = running->thread;
  }
};

struct History {
  Record latest[3];  // by Access

  [[gnu::always_inline]] void add(Access access, const char* where, Who by = Who::Thread) {
    static const char* const kNames[] = {"a read", "a write", "an atomic"};
#pragma GCC unroll 3
    for (int kind = 0; kind < 3; ++kind) {
      const Record& earlier = latest[kind];
      if ((kind == int(access) && access != Access::Write) || earlier.comes_before_now(by))
        continue;
      abandon("a data race in %s memory: nothing orders %s after %s by %s", where,
              kNames[int(access)], kNames[kind],
              earlier.time < running->block_began ? "another block" : "another thread");
    }
    latest[int(access)].add_now(by);
  }
};

}  // namespace emulator
