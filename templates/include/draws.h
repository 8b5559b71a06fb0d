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

}  // namespace jf
