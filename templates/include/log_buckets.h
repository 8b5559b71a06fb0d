// `int(log(n) / c)` from a table. codegen/jagforge/products/logarithms.py says when that pays.
#pragma once

#include <math.h>

#include "include/base.h"

namespace jf {

// kConstant has the bits of `c`, which with kTimes is a factor and else a divisor.
template <u64 kConstant, bool kTimes>
JF_INLINE i64 bucket_by_log(double n) {
  const double c = bit_cast<double>(kConstant);
  return i64(kTimes ? ::log(n) * c : ::log(n) / c);
}

// The exponent of `double(n)` and kBits more pick a cell, in which at most one bucket ends.
template <u64 kConstant, bool kTimes, int kBits>
struct LogBuckets {
  static constexpr int kShift = 52 - kBits, kCells = 64 << kBits;
  static constexpr u64 kOne = u64(1023) << 52;

  struct Cell {
    u64 last;  // the bits of its last double in `bucket`
    i64 bucket;
  } cells[kCells];

  LogBuckets() {
    const auto of = [](u64 bits) {
      return bucket_by_log<kConstant, kTimes>(bit_cast<double>(bits));
    };
    for (u64 at = 0; at < kCells; ++at) {
      Cell& cell = cells[at] = {kOne + (at << kShift), of(kOne + (at << kShift))};
      for (u64 step = u64(1) << (kShift - 1); step; step /= 2) {
        if (of(cell.last + step) == cell.bucket) cell.last += step;
      }
    }
  }

  JF_INLINE i64 operator[](double n) const {
    const u64 bits = bit_cast<u64>(n);
    const Cell& cell = cells[(bits - kOne) >> kShift];
    return cell.bucket + (bits > cell.last);
  }
};

#if !defined(__CUDACC__) && !defined(JF_EMULATED)
template <u64 kConstant, bool kTimes, int kBits>
static const LogBuckets<kConstant, kTimes, kBits> log_buckets;
#endif

// A tile may ask for a number below 1, whose bucket it does not use.
template <u64 kConstant, bool kTimes, int kBits>
JF_INLINE i64 log_bucket(i64 n) {
  const double number = double(n < 1 ? 1 : n);
#if defined(__CUDACC__) || defined(JF_EMULATED)
  return bucket_by_log<kConstant, kTimes>(number);
#else
  return log_buckets<kConstant, kTimes, kBits>[number];
#endif
}

}  // namespace jf
