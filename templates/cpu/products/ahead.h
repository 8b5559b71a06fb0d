// Memory that a worker will need. Products have time to spare for loads, so they ask for a few
// lines of it now and then, and the copies and stores between them find it in the cache.
#pragma once

#include "include/base.h"

namespace jf::products {

// Some rows of memory, which are asked for in pieces of four lines.
class Wanted {
 public:
  // Any address will do. Of more than fit, the oldest are dropped.
  void add(uintptr_t first, u64 stride, int rows, i64 bytes) {
    for (const uintptr_t start : latest_) {  // two products often read the same rows
      if (start == first) return;
    }
    latest_[regions_++ % 4] = first;
    u64 last = last_;
    for (i64 at = 0; at < min<i64>(bytes, 4 * kPiece); at += kPiece) {
      for (int row = 0; row < rows; ++row) pieces_[last++ % kMost] = first + at + row * stride;
    }
    last_ = last, first_ = max(first_, last - min(last, kMost));
  }

  JF_INLINE bool advance() {
    if (first_ == last_) return false;
    const uintptr_t piece = pieces_[first_++ % kMost];
    for (int at = 0; at < kPiece; at += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(piece + at), 0, 2);
    return true;
  }

 private:
  static constexpr int kPiece = 256;
  static constexpr u64 kMost = 1024;

  uintptr_t pieces_[kMost], latest_[4];
  u64 first_, last_, regions_;  // zeros at first
};

struct Ahead {
  Wanted soon, later;  // for the next block of keys, and for the next queries

  JF_INLINE void advance() {
    if (!(soon.advance() && soon.advance()) && later.advance()) later.advance();
  }
};

}  // namespace jf::products
