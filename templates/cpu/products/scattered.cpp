#include "cpu/products/scattered.h"

#include <sched.h>

#include "cpu/simd/elements.h"

namespace jf::products {

// The exponents are cut into fixed bins of 32. A total has the sum of its terms' bits in each of
// the three highest bins that any term has reached, so it is the same in whatever order they come.
struct ScatteredSums::Total {
  static constexpr int kBits = 32, kBias = 1075;
  i64 bins[3];  // the highest first
  int top;
  float special;  // the sum of the terms that are not finite

  void add(double term) {
    const u64 bits = bit_cast<u64>(term), fraction = bits & ((u64{1} << 52) - 1);
    const int biased = bits >> 52 & 0x7ff, exponent = max(biased, 1);
    if (biased == 0x7ff) return void(special += float(term));
    const int bin = exponent / kBits + 2;  // the highest of the three that its 53 bits can reach
    for (int shift = 0; shift < min(bin - top, 3); ++shift)
      bins[2] = bins[1], bins[1] = bins[0], bins[0] = 0;
    top = max(top, bin);
    const auto digits = (unsigned __int128)(fraction | u64(biased > 0) << 52) << exponent % kBits;
    for (int at = top - bin, own = 2; at < 3; ++at, --own) {
      const i64 digit = uint32_t(digits >> own * kBits);
      bins[at] += term < 0 ? -digit : digit;
    }
  }

  double value() const {
    if (special != 0) return special == special ? special : NAN;
    const __int128 sum =
        (__int128(bins[0]) * (i64{1} << kBits) + bins[1]) * (i64{1} << kBits) + bins[2];
    return sum ? ldexp(double(sum), (top - 2) * kBits - kBias) : 0;
  }
};

ScatteredSums::ScatteredSums(Device& device, const Tensor& target)
    : target_(target), totals_(device.call.host_array<Total>(target.numel())) {
  for (i64 position = 0; position < target.numel(); ++position) totals_[position] = {};
}

ScatteredSums::Part ScatteredSums::part(Worker& worker, int slot) {
  const i64 runs = ceil_div(target_.numel(), kRun);
  Part part;
  part.whole_ = this;
  part.next_copy_ = target_.numel() <= kMostCopied ? runs * kRun + 8 : 0;  // no multiple of 4 KiB
  const i64 sums = runs * kRun + (kCopies - 1) * part.next_copy_;
  part.sums_ = worker.growing<double>(slot, sums + 2 * runs + 1);
  part.touched_ = reinterpret_cast<i64*>(part.sums_ + sums);
  part.is_touched_ = reinterpret_cast<bool*>(part.touched_ + runs + 1);
  return part;
}

void ScatteredSums::take(double* sums, i64 next_copy, i64* touched, bool* is_touched) {
  while (is_busy_.exchange(true, std::memory_order_acquire)) sched_yield();
  for (; touched[0] > 0; --touched[0]) {
    const i64 run = touched[touched[0]];
    is_touched[run] = false;
    for (i64 position = run * kRun; position < (run + 1) * kRun; ++position) {
      double sum = 0;
      for (i64 copy = 0; copy < (next_copy ? kCopies : 1); ++copy) {
        sum += sums[position + copy * next_copy];
        sums[position + copy * next_copy] = 0;
      }
      if (sum != 0) totals_[position].add(sum);
    }
  }
  is_busy_.store(false, std::memory_order_release);
}

void ScatteredSums::finish() const {
  for (i64 position = 0; position < target_.numel(); ++position)
    write_float(target_.data, target_.dtype, position, totals_[position].value());
}

}  // namespace jf::products
