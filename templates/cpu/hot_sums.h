// Keeps a scatter's float32 sums accurate, however often one place is added to.
//
// A float32 sum loses the last bits of each term once it has grown: a million times 0.1 gives
// 100958. So after every 256 additions to a unit, such as a row, its sums move into doubles and
// start again from zero. That depends only on the unit's own terms, and so not on the threads.
#pragma once

#include <memory>

#include "include/base.h"

namespace jf {

// For one task, within Device::run(), which reports a lack of memory.
class HotSums {
 public:
  static constexpr i64 kPeriod = 256;

  // No unit gets more than `additions`.
  HotSums(i64 units, i64 additions);
  ~HotSums();

  // Follows an addition to a unit, whose `size` sums are at `sums`.
  JF_INLINE void note(i64 unit, float* sums, i64 size) {
    if (counts_ && !JF_LIKELY(++counts_[unit])) set_aside(sums, size);
  }

  // The same for `count` units that follow each other.
  JF_INLINE void note(i64 first, i64 count, float* sums, i64 size) {
    if (!counts_) return;
    uint8_t* const counts = counts_.get() + first;
    uint8_t least = 1;
    for (i64 k = 0; k < count; ++k) least = min(least, ++counts[k]);
    for (i64 k = 0; !least && k < count; ++k) {
      if (!counts[k]) set_aside(sums + k * size, size);
    }
  }

  JF_INLINE void note(i64, double*, i64) {}
  JF_INLINE void note(i64, i64, double*, i64) {}

  // Puts back what was set aside.
  void finish();

  // The unit's number now stands for other sums.
  void restart(i64 unit) {
    if (counts_) counts_[unit] = 0;
  }

 private:
  struct Totals;

  [[gnu::cold]] void set_aside(float* sums, i64 size);

  std::unique_ptr<uint8_t[]> counts_;  // they wrap at kPeriod
  std::unique_ptr<Totals> totals_;
};

}  // namespace jf
