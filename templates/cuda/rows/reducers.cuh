// How terms combine, within a thread and between the threads of a warp.
#pragma once

#include "cuda/rows/formats.cuh"

namespace jf::teams {

struct Sum {
  template <class T>
  JF_DEVICE static T of(T a, T b) {
    return a + b;
  }
};

// These two keep a NaN. Of bools, they are `any` and `all`.
struct Max {
  template <class T>
  JF_DEVICE static T of(T a, T b) {
    return b != b || b > a ? b : a;
  }
};

struct Min {
  template <class T>
  JF_DEVICE static T of(T a, T b) {
    return b != b || b < a ? b : a;
  }
};

template <class Reducer, class T>
JF_DEVICE T combined(T a, T b) {
  return Reducer::of(a, b);
}

template <class Reducer, class T, int kSize>
JF_DEVICE Row<T, kSize> combined(Row<T, kSize> a, Row<T, kSize> b) {
  JF_EACH(k, kSize) a[k] = Reducer::of(a[k], b[k]);
  return a;
}

// A float32 sum loses the last bits of its terms once it has grown. So every 256 terms, this moves
// a thread's total aside, and leaves it only what that addition has rounded off. Other reductions
// need no help.
template <class Reducer, class Total>
struct LongSum {
  JF_DEVICE void note(Total&, int = 1) {}
  JF_DEVICE void finish(Total&) {}
};

template <int kSize>
class LongFloatSum {
 public:
  // Follows the addition of so many terms, a power of two.
  template <class Total>
  JF_DEVICE void note(Total& total, int terms = 1) {
    if ((terms_ += terms) % kPeriod) return;
    JF_EACH(k, kSize) {
      const float old = aside_[k], sum = old + at(total, k), added = sum - old;
      const float lost = (old - (sum - added)) + (at(total, k) - added);
      aside_[k] = sum;
      at(total, k) = lost == lost ? lost : 0;  // it is NaN if the sum is not finite
    }
  }

  template <class Total>
  JF_DEVICE void finish(Total& total) {
    JF_EACH(k, kSize) at(total, k) += aside_[k];
  }

 private:
  static constexpr unsigned kPeriod = 256;

  JF_DEVICE static float& at(float& total, int) { return total; }
  JF_DEVICE static float& at(Row<float, kSize>& total, int k) { return total[k]; }

  unsigned terms_ = 0;
  float aside_[kSize] = {};
};

template <>
struct LongSum<Sum, float> : LongFloatSum<1> {};
template <int kSize>
struct LongSum<Sum, Row<float, kSize>> : LongFloatSum<kSize> {};

template <class Total>
JF_DEVICE LongSum<Sum, Total> long_sum(const Total&) {
  return {};
}

// The aligned run of 2^bits threads that this one is in.
JF_DEVICE unsigned mask_of_run(int bits) {
  return kAllLanes >> (kWarp - (1 << bits)) << (lane_index() >> bits << bits);
}

// Combines the values of two threads `distance` apart. Both get the same bits.
template <class Reducer, class T>
JF_DEVICE T paired(unsigned mask, T own, int distance) {
  T other;
  if constexpr (std::is_same_v<T, ExactSum>) {
    const u64 low = __shfl_xor_sync(mask, u64(own), distance);
    other = ExactSum(__shfl_xor_sync(mask, i64(own >> 64), distance)) * (ExactSum{1} << 64) + low;
  } else {
    other = __shfl_xor_sync(mask, +own, distance);
  }
  // Of 0.0 and -0.0, the extremes take the first.
  constexpr bool kOrdered = std::is_floating_point_v<T> && !std::is_same_v<Reducer, Sum>;
  return kOrdered && (threadIdx.x & distance) ? Reducer::of(other, own) : Reducer::of(own, other);
}

template <class Reducer, class T, int kSize>
JF_DEVICE Row<T, kSize> paired(unsigned mask, Row<T, kSize> own, int distance) {
  JF_EACH(k, kSize) own[k] = paired<Reducer>(mask, own[k], distance);
  return own;
}

// Over the threads whose numbers differ only in bits [low, high).
template <class Reducer, class T>
JF_DEVICE T across(unsigned mask, T own, int low, int high) {
  JF_ROLLED for (int bit = low; bit < high; ++bit) own = paired<Reducer>(mask, own, 1 << bit);
  return own;
}

}  // namespace jf::teams
