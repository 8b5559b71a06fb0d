// Sums at any places, such as the gradient of `bias[i - j]`, with no memory for each pair.
//
// A tile sums its own terms in doubles. The sums of the tiles are then added in fixed point, where
// their order makes no difference, so no tile waits for another.
#pragma once

#include <atomic>

#include "cpu/simd/worker.h"

namespace jf::products {

class ScatteredSums {
 public:
  // One tile's sums, which are zeros before and after.
  class Part {
   public:
    // Neighbouring pairs often add at one place, and each would wait for the one before. So a
    // small target has several copies of its sums, which take turns.
    JF_INLINE void add(i64 position, double term) const {
      sums_[position + ++turn_ % kCopies * next_copy_] += term;
      touch(u64(position) / kRun);
    }

    template <class Real>
    JF_INLINE void add_row(i64 start, Table<Real> terms, i64 width) const {
      for (i64 k = 0; k < width; ++k) sums_[start + k] += terms[k];
      for (i64 k = start / kRun; k * kRun < start + width; ++k) touch(k);
    }

    JF_INLINE void commit() const { whole_->take(sums_, next_copy_, touched_, is_touched_); }

   private:
    friend class ScatteredSums;

    JF_INLINE void touch(i64 run) const {
      if (JF_LIKELY(is_touched_[run])) return;
      is_touched_[run] = true;
      touched_[++touched_[0]] = run;
    }

    ScatteredSums* whole_;
    double* sums_;
    u64 next_copy_;  // 0 if there is only one
    mutable u64 turn_ = 0;
    i64* touched_;  // how many runs of sums have terms, and then which
    bool* is_touched_;
  };

  ScatteredSums(Device& device, const Tensor& target);
  Part part(Worker& worker, int slot);
  // Writes all of the target, if it is present.
  void finish() const;

 private:
  static constexpr i64 kRun = 64, kCopies = 4, kMostCopied = 1024;
  struct Total;

  void take(double* sums, i64 next_copy, i64* touched, bool* is_touched);

  Tensor target_;
  Total* totals_;
  std::atomic<bool> is_busy_{false};
};

}  // namespace jf::products
