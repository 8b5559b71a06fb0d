// Goes through two loops with the inner one outside, for work whose reads lie in that order.
#pragma once

#include "cpu/device.h"

namespace jf {

// Iteration `o * inner + i` is at (o, i). A task has some values of `i`, and takes a strip of those
// at a time for each `o`. So what it writes in the order of the iterations is `outer` streams.
struct Crosswise {
  static constexpr i64 kStrip = 32;

  i64 outer, inner;

  Crosswise(i64 count, i64 inner) : outer(inner ? count / inner : 0), inner(inner) {}

  // With too many streams, each would have left the cache before its next turn.
  bool pays() const { return 1 < outer && outer <= min<i64>(inner, 1024); }

  // Calls `use(first, last, end)` with each strip's iterations, and the end of the task's in that
  // stream, until it returns false.
  template <class Use>
  JF_INLINE void for_strips(const Task& task, Use use) const {
    for (i64 first = task.first(inner), end = task.last(inner); first < end; first += kStrip) {
      const i64 last = min(first + kStrip, end);
      for (i64 base = 0, count = outer * inner; base < count; base += inner) {
        if (!use(base + first, base + last, base + end)) return;
      }
    }
  }
};

}  // namespace jf
