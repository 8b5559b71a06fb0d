// Finds data races. Each byte remembers its latest read, write and atomic in this launch; a new
// access races with one of another kind, or with a write, unless a barrier lies between the two.
#pragma once

#include <algorithm>

#include "emulator/state.h"

namespace emulator {

// One record can stand for unordered accesses by several threads. Each value after Thread is for an
// aligned run of twice as many, up to a warp.
enum class Who : uint16_t { Nobody, Thread, Warp = Thread + 5, Block };

// A new access is made `by` the running thread alone, or by its whole warp.
struct Record {
  uint32_t time;
  uint16_t thread;
  Who who;

  // The fewest threads that include the record's and those of a new access.
  Who joined(Who by) const {
    const int apart = 32 - __builtin_clz((thread ^ running->thread) << 1 | 1);
    return std::min(std::max({who, by, Who(apart)}), Who::Block);
  }

  // Nothing orders two blocks of one launch.
  bool comes_before_now(Who by) const {
    if (who == Who::Nobody) return true;
    if (time < running->block_began) return false;
    if (time < running->block_synced) return true;
    const Who all = joined(by);
    if (all == Who::Thread) return true;
    return all != Who::Block && time < running->run_synced[int(all) - int(Who::Thread)];
  }

  void add_now(Who by) {
    if (who != Who::Nobody && time < running->block_began) return;
    who = comes_before_now(by) ? by : joined(by);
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
