// Types and arithmetic that generated code uses on every device.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

// Each inlined copy would get the sanitizers' checks anew, which doubles the time to compile.
#ifdef JF_SANITIZED
#define JF_ALWAYS_INLINE
#else
#define JF_ALWAYS_INLINE __attribute__((always_inline))
#endif

#ifdef __CUDACC__
#define JF_INLINE __host__ __device__ __forceinline__
#else
#define JF_INLINE JF_ALWAYS_INLINE inline
#endif

// A generated kernel is inlined into one function. g++ is a fifth quicker if it is told so once, by
// `flatten`, than at each level of nested lambdas. It may leave calls in a clone of the function, so
// it is to make none. Other compilers flatten only one level.
#if defined(__clang__) || defined(__CUDACC__) || defined(JF_SANITIZED)
#define JF_LAMBDA JF_ALWAYS_INLINE
#define JF_FLATTEN
#else
#define JF_LAMBDA
#define JF_FLATTEN __attribute__((flatten, noclone))
#endif

#define JF_LIKELY(condition) __builtin_expect(bool(condition), true)

namespace jf {

using i64 = int64_t;
using u64 = uint64_t;

// An optional scalar argument.
template <class T>
struct Maybe {
  T value;
  bool present;
};

// The outcomes of a step's invariant conditions that can occur, each as a set of bits.
template <int... kModes>
struct Modes {};

template <class To, class From>
JF_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Of floats, both keep a NaN.
template <class T>
JF_INLINE T min(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return b < a || b != b ? b : a;
  return b < a ? b : a;
}

template <class T>
JF_INLINE T max(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return a < b || b != b ? b : a;
  return a < b ? b : a;
}

// 0 for a zero, and for NaN.
template <class T>
JF_INLINE T sign(T x) {
  return T((x > 0) - (x < 0));
}

JF_INLINE double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }

JF_INLINE i64 ceil_div(i64 a, i64 b) { return a / b + (a % b != 0); }

// 0 <= index < size, for a size that is not negative.
JF_INLINE bool below(u64 index, i64 size) { return index < u64(size); }

template <class T>
JF_INLINE T wrapping_add(u64 a, u64 b) {
  return T(a + b);
}

template <class T>
JF_INLINE T wrapping_sub(u64 a, u64 b) {
  return T(a - b);
}

template <class T>
JF_INLINE T wrapping_mul(u64 a, u64 b) {
  return T(a * b);
}

JF_INLINE u64 mulhigh(u64 a, u64 b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return u64((unsigned __int128)a * b >> 64);
#endif
}

template <class T>
JF_INLINE bool add_overflows(T a, T b) {
  const T sum = wrapping_add<T>(a, b);
  if constexpr (std::is_signed_v<T>) return ((a ^ sum) & (b ^ sum)) < 0;
  return sum < a;
}

template <class T>
JF_INLINE bool sub_overflows(T a, T b) {
  if constexpr (std::is_signed_v<T>) return ((a ^ b) & (a ^ wrapping_sub<T>(a, b))) < 0;
  return a < b;
}

template <class T>
JF_INLINE bool mul_overflows(T a, T b) {
  if constexpr (std::is_signed_v<T>) return (__int128)a * b != wrapping_mul<T>(a, b);
  return mulhigh(a, b) != 0;
}

// For values that are not negative. Unlike a checked sum it is associative, so any split of the
// work gives the same total.
JF_INLINE i64 saturating_add(i64 a, i64 b) { return i64(min<u64>(u64(a) + u64(b), INT64_MAX)); }

JF_INLINE i64 saturating_mul(i64 a, i64 b) { return mul_overflows(a, b) ? INT64_MAX : a * b; }

// The exact result, or the nearest int64 to it.
JF_INLINE i64 clamped_add(i64 a, i64 b) {
  return add_overflows(a, b) ? (a < 0 ? INT64_MIN : INT64_MAX) : a + b;
}
JF_INLINE i64 clamped_sub(i64 a, i64 b) {
  return sub_overflows(a, b) ? (a < 0 ? INT64_MIN : INT64_MAX) : a - b;
}
JF_INLINE i64 clamped_mul(i64 a, i64 b) {
  return mul_overflows(a, b) ? ((a ^ b) < 0 ? INT64_MIN : INT64_MAX) : a * b;
}

// Integers are summed in 128 bits, so whether a sum overflows does not depend on its order.
using ExactSum = __int128;

JF_INLINE i64 saturated(ExactSum sum) {
  return sum == i64(sum) ? i64(sum) : sum < 0 ? INT64_MIN : INT64_MAX;
}

// Python's // and %. They never trap: a guard reports a zero divisor where the result matters.
template <class T>
JF_INLINE T div(T a, T b) {
  if (b == 0) return 0;
  if constexpr (std::is_signed_v<T>) {
    if (b == -1) return wrapping_sub<T>(0, a);
    return a / b - (a % b != 0 && (a ^ b) < 0);
  }
  return a / b;
}

template <class T>
JF_INLINE T mod(T a, T b) {
  return wrapping_sub<T>(a, wrapping_mul<T>(div(a, b), b));
}

JF_INLINE int bit_width(u64 value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(value);
#else
  return value ? 64 - __builtin_clzll(value) : 0;
#endif
}

// How many of the lowest `count` bits are set, for a count from 0 to 64.
JF_INLINE i64 ones(u64 word, i64 count) {
  u64 kept = count ? word << (64 - count) : 0;
#ifdef __CUDA_ARCH__
  return __popcll(kept);
#else  // for plain x86-64, the builtin is a call
  kept -= kept >> 1 & 0x5555555555555555;
  kept = (kept & 0x3333333333333333) + (kept >> 2 & 0x3333333333333333);
  return ((kept + (kept >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
#endif
}

// Division by an invariant as a multiplication, exact for all 64-bit operands (Granlund and
// Montgomery, "Division by Invariant Integers using Multiplication", figure 4.1).
struct Divider {
  u64 divisor;
  u64 multiplier;
  int first_shift;
  int second_shift;

  Divider() = default;

  JF_INLINE explicit Divider(u64 by) : divisor(by), multiplier(0), first_shift(0), second_shift(0) {
    if (by <= 1) return;
    const int bits = bit_width(by - 1);
    const u64 excess = (bits == 64 ? 0 : u64{1} << bits) - by;
    multiplier = u64(((unsigned __int128)excess << 64) / by) + 1;
    first_shift = 1;
    second_shift = bits - 1;
  }

  template <class T>
  JF_INLINE T div(T value) const {
    const u64 high = mulhigh(multiplier, u64(value));
    return T((high + ((u64(value) - high) >> first_shift)) >> second_shift);
  }

  template <class T>
  JF_INLINE T mod(T value) const {
    return T(u64(value) - div(u64(value)) * divisor);
  }
};

// a * b // divisor, with the product kept whole.
JF_INLINE u64 muldiv(u64 a, u64 b, u64 divisor) {
  return divisor ? u64((unsigned __int128)a * b / divisor) : 0;
}

JF_INLINE u64 muldiv(u64 a, u64 b, const Divider& by) {
  return mulhigh(a, b) == 0 ? by.div(a * b) : muldiv(a, b, by.divisor);
}

}  // namespace jf
