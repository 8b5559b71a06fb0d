// Memory that a worker will need soon. Products have time to spare for loads, so they ask for a few
// lines of it now and then, and the copies and stores between them find it in the cache.
#pragma once

#include "include/base.h"

namespace jf::products {

class Ahead {
 public:
  // Any address will do. Of more than fit, the oldest is dropped.
  void expect(uintptr_t first, u64 stride, int rows, i64 bytes) {
    if (rows <= 0 || bytes <= 0) return;
    for (u64 back = 1; back <= 4; ++back) {  // two products often read the same rows
      if (regions_[(last_ - back) % kMost].start == first) return;
    }
    regions_[last_++ % kMost] = {first, first, stride, rows, int(min<i64>(bytes, 1024) + 63) / 64};
    first_ += last_ - first_ > kMost;
  }

  JF_INLINE void advance(int lines) {
    while (lines > 0 && first_ != last_) {
      Region& own = regions_[first_ % kMost];
      for (int line = 0; line < own.lines; line += 4) {
        for (int k = line; k < line + 4; ++k)
          __builtin_prefetch(reinterpret_cast<const void*>(own.row + 64 * k), 0, 2);
      }
      lines -= own.lines, own.row += own.stride;
      first_ += --own.rows == 0;
    }
  }

 private:
  static constexpr u64 kMost = 16;
  struct Region {
    uintptr_t start, row;
    u64 stride;
    int rows, lines;
  };

  Region regions_[kMost];
  u64 first_, last_;  // zeros at first
};

}  // namespace jf::products
