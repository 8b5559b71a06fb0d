// Elements that lie in segments, and the ways to reduce a segment to one value.
#pragma once

#include "include/dispatch.h"

namespace jf {

struct Ragged {
  const i64* starts;  // of each segment, and then the end of the last
  i64 segments, elements;
};

inline const i64* starts_in(const Tensor& table) { return table.as<i64>(); }

template <class T>
struct SumOf {
  T sum = 0;

  JF_INLINE void add(T term) { sum += term; }
  JF_INLINE void merge(const SumOf& other) { sum += other.sum; }
  JF_INLINE T value() const { return sum; }
};

template <>
struct SumOf<i64> {
  ExactSum sum = 0;

  JF_INLINE void add(i64 term) { sum += term; }
  JF_INLINE void merge(const SumOf& other) { sum += other.sum; }
  JF_INLINE i64 value() const { return saturated(sum); }
};

template <class T>
struct MinOf {
  T least = std::is_integral_v<T> ? T(INT64_MAX) : T(HUGE_VAL);

  JF_INLINE void add(T term) { least = min(least, term); }
  JF_INLINE void merge(const MinOf& other) { add(other.least); }
  JF_INLINE T value() const { return least; }
};

template <class T>
struct MaxOf {
  T most = std::is_integral_v<T> ? T(INT64_MIN) : T(-HUGE_VAL);

  JF_INLINE void add(T term) { most = max(most, term); }
  JF_INLINE void merge(const MaxOf& other) { add(other.most); }
  JF_INLINE T value() const { return most; }
};

// How data of type T is summed, and whether a sum can be stored as a T.
template <class T>
using DataSum = SumOf<std::conditional_t<std::is_integral_v<T>, i64, double>>;

template <class T>
JF_INLINE bool store_sum(T& target, const DataSum<T>& total) {
  target = T(total.sum);
  if constexpr (std::is_integral_v<T>) return target == total.sum;
  return true;
}

using among_numbers =
    among<float, int32_t, int64_t, Half, BFloat16, double, int16_t, int8_t, uint8_t>;

}  // namespace jf
