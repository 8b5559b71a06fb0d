// The language's random numbers. codegen/jagforge/ir/draws.py defines them, and says why so.
#pragma once

#include "include/base.h"

namespace jf {

constexpr int kPhiloxRounds = 7, kDrawnBits = 24;
constexpr uint32_t kPhiloxMultiplier = 0xD256D193, kPhiloxKeyStep = 0x9E3779B9;
constexpr u64 kSpread = 0xD1342543DE82EF95;

// Philox2x32. The first word of the counter, and of the result, is the low one.
JF_INLINE u64 philox(u64 counter, uint32_t key) {
  uint32_t low = uint32_t(counter), high = uint32_t(counter >> 32);
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int round = 0; round < kPhiloxRounds; ++round, key += kPhiloxKeyStep) {
    const u64 product = u64(low) * kPhiloxMultiplier;
    low = uint32_t(product >> 32) ^ key ^ high;
    high = uint32_t(product);
  }
  return u64(high) << 32 | low;
}

template <class... Integers>
JF_INLINE u64 counter_of(u64 key, Integers... integers) {
  u64 counter = key + sizeof...(integers), weight = 1;
  ((weight *= kSpread, counter += u64(integers) * weight), ...);
  return counter;
}

template <class T, class... Integers>
JF_INLINE T uniform(u64 key, Integers... integers) {
  const uint32_t word = uint32_t(philox(counter_of(key, integers...), uint32_t(key)));
  return T(int32_t(word >> (32 - kDrawnBits))) * T(1.0 / (1 << kDrawnBits));
}

// Of a 16-bit float with so many bits of fraction: the gap above 1, and the power of two below which
// the gaps get no smaller.
JF_INLINE float unit_gap(i64 bits) { return bits == 10 ? 0x1p-10f : 0x1p-7f; }
JF_INLINE float least_binade(i64 bits) { return bits == 10 ? 0x1p-14f : 0x1p-119f; }

// One of the two such floats around `value`: the upper one if `number` is below its share.
template <class T>
JF_INLINE T round_randomly(T value, T number, i64 bits) {
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, u64>;
  const T binade = bit_cast<T>(Word(bit_cast<Word>(value) & bit_cast<Word>(T(__builtin_inff()))));
  const T least = least_binade(bits), most = 0x1p127f;  // so an infinity stays one
  const T gap = (binade < least ? least : binade < most ? binade : most) * T(unit_gap(bits));
  const T steps = value / gap, below = ::floor(steps);
  return (below + T(number < steps - below)) * gap;
}

}  // namespace jf
