// What the scatter-adds share. A task owns a range of the target and adds what falls into it in the
// order of the picks, so the sums have the same bits for any number of threads.
//
// Their loops stay apart for speed: rows have widths that are compiled in, and whole segments need
// neither bands nor a count for each row. Added as general runs, most segments are much slower.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/device.h"
#include "cpu/hot_sums.h"

namespace jf {

constexpr i64 kPickCost = 32;  // in bytes copied
constexpr i64 kTile = 512;

// The weight of terms that have none, which the compiler leaves out of each product.
using One = std::integral_constant<int, 1>;

template <class T, class Weight = One>
JF_INLINE void add_run(T* to, const T* from, i64 count, Weight weight = {}) {
  typedef T Wide __attribute__((vector_size(32), aligned(1), may_alias));
  typedef T Narrow __attribute__((vector_size(16), aligned(1), may_alias));
  constexpr i64 kLanes = 32 / sizeof(T);
  for (; count >= kLanes; count -= kLanes, to += kLanes, from += kLanes) {
    *reinterpret_cast<Wide*>(to) += T(weight) * *reinterpret_cast<const Wide*>(from);
  }
  if (count >= kLanes / 2) {
    *reinterpret_cast<Narrow*>(to) += T(weight) * *reinterpret_cast<const Narrow*>(from);
    count -= kLanes / 2, to += kLanes / 2, from += kLanes / 2;
  }
  for (i64 k = 0; k < kLanes / 2 - 1 && k < count; ++k) to[k] += T(weight) * from[k];
}

template <class Target, class T, class Weight = One>
void add_widened(Target, float* sums, const T* from, i64 count, Weight weight = {}) {
  for (i64 k = 0; k < count; ++k) sums[k] += float(weight) * float(from[k]);
}

template <class Target, class T>
void store_narrowed(Target, T* to, const float* sums, i64 count) {
  for (i64 k = 0; k < count; ++k) to[k] = T(sums[k]);
}

#ifdef __x86_64__
template <class Target, class Weight = One, class = std::enable_if_t<(Target::kBytes > 16)>>
[[JF_AVX2]] void add_widened(Target, float* sums, const Half* from, i64 count, Weight weight = {}) {
  for (; count >= 8; count -= 8, sums += 8, from += 8) {
    const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    _mm256_storeu_ps(sums, _mm256_add_ps(_mm256_loadu_ps(sums), float(weight) * wide));
  }
  add_widened(Portable{}, sums, from, count, weight);
}

template <class Target, class = std::enable_if_t<(Target::kBytes > 16)>>
[[JF_AVX2]] void store_narrowed(Target, Half* to, const float* sums, i64 count) {
  for (; count >= 8; count -= 8, sums += 8, to += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(_mm256_loadu_ps(sums), 0));
  }
  store_narrowed(Portable{}, to, sums, count);
}
#endif

// Adds values of T to their sums, which for the 16-bit floats are floats.
template <class Target, class T, class Weight = One>
JF_INLINE void add_terms(Target isa, Accumulator<T>* sums, const T* from, i64 count,
                         Weight weight = {}) {
  if constexpr (sizeof(T) == 2) {
    add_widened(isa, sums, from, count, weight);
  } else {
    add_run(sums, from, count, weight);
  }
}

// For the sums of a tensor of T.
template <class T>
HotSums hot_sums_for(i64 units, i64 additions) {
  return HotSums(units, std::is_same_v<T, double> ? 0 : additions);
}

inline bool is_widened(const Tensor& target) { return bytes_of(real_part(target.dtype)) == 2; }

inline i64 reals(const Tensor& tensor, i64 elements) {
  return elements * (real_part(tensor.dtype) == tensor.dtype ? 1 : 2);
}

}  // namespace jf
