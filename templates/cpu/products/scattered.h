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
    JF_INLINE void add(i64 position, double term) const {
      sums_[position] += term;
      touch(u64(position) / kRun);
    }

    template <class Real>
    JF_INLINE void add_row(i64 start, Table<Real> terms, i64 width) const {
      for (i64 k = 0; k < width; ++k) sums_[start + k] += terms[k];
      for (i64 k = start / kRun; k * kRun < start + width; ++k) touch(k);
    }

    void commit() const;

   private:
    friend class ScatteredSums;

    JF_INLINE void touch(i64 run) const {
      if (JF_LIKELY(is_touched_[run])) return;
      is_touched_[run] = true;
      touched_[++touched_[0]] = run;
    }

    ScatteredSums* whole_;
    double* sums_;
    i64* touched_;  // how many runs of sums have terms, and then which
    bool* is_touched_;
  };

  ScatteredSums(Device& device, const Tensor& target);
  Part part(Worker& worker, int slot);
  // Writes all of the target, if it is present.
  void finish() const;

 private:
  static constexpr i64 kRun = 64;
  struct Total;

  Tensor target_;
  Total* totals_;
  std::atomic<bool> is_busy_{false};
};

}  // namespace jf::products
