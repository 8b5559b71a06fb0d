// Sums at any places, such as the gradient of `bias[i - j]`, with no memory for each pair.
//
// Each element is a fixed-point number that spans all exponents, with a word for each 28 bits.
// Adding to those is exact, so the order in which the threads come makes no difference.
#pragma once

#include "cuda/products/layout.cuh"

namespace jf::tiles {

template <class Real>
struct Digits {
  static constexpr int kBits = 28;  // a word has room for 2^35 additions
  static constexpr int kFraction = sizeof(Real) == 4 ? 23 : 52,
                       kSpecial = sizeof(Real) == 4 ? 255 : 2047;
  static constexpr int kReached = (kFraction + kBits - 1) / kBits + 1;  // by one term
  static constexpr int kCount = (kSpecial - 1) / kBits + kReached;
  static constexpr int kWords = kCount + 1;  // the last notes the terms that are not finite
  enum : Atomic { kAbove = 1, kBelow = 2 };  // a NaN is both
};

struct ScatteredSums {
  Atomic* words;

  template <class Real>
  JF_DEVICE void add(i64 position, Real term) const {
    using D = Digits<Real>;
    if (term == 0) return;
    Atomic* const own = words + position * D::kWords;
    const u64 bits = bit_cast<std::conditional_t<sizeof(Real) == 4, uint32_t, u64>>(term);
    const int biased = bits >> D::kFraction & D::kSpecial, exponent = max(biased, 1);
    if (biased == D::kSpecial) {
      atomicOr(own + D::kCount, (term < 0 ? 0 : D::kAbove) | (term > 0 ? 0 : D::kBelow));
      return;
    }
    const u64 whole = (bits & ((u64{1} << D::kFraction) - 1)) | u64(biased > 0) << D::kFraction;
    const int shift = exponent % D::kBits;
#pragma unroll
    for (int k = 0; k < D::kReached; ++k) {
      const u64 digit = (k ? whole >> (k * D::kBits - shift) : whole << shift) % (1 << D::kBits);
      if (digit) atomicAdd(own + exponent / D::kBits + k, Atomic(term < 0 ? -digit : digit));
    }
  }
};

// A thread adds up its terms for as long as their place stays the same.
template <class Real>
struct Scatterer {
  const ScatteredSums& sums;
  i64 position = 0;
  double pending = 0;

  JF_DEVICE void add(i64 at, Real term) {
    if (at != position) flush();
    position = at, pending += term;
  }

  JF_DEVICE void flush() { sums.add(position, Real(pending)), pending = 0; }
};

ScatteredSums zeroed_sums(Device& device, const Tensor& target, bool in_double);

// Writes all of the target, if it is present.
void write_sums(Device& device, const ScatteredSums& sums, const Tensor& target, bool in_double);

}  // namespace jf::tiles
