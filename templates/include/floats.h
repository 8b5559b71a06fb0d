// The two 16-bit floats. Arithmetic is done in float; stores round to nearest, ties to even.
#pragma once

#include "include/base.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace jf {

struct Half {
  uint16_t bits;

  Half() = default;

  JF_INLINE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t all = bit_cast<uint32_t>(value), magnitude = all & 0x7fffffff;
    uint32_t rounded;
    if (magnitude >= 0x47800000) {  // 65536 and up
      rounded = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {  // subnormal: a float near 0.5 has just the right step
      rounded = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    } else {
      rounded = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = uint16_t((all >> 16 & 0x8000) | rounded);
#endif
  }

  JF_INLINE operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7fff;
    uint32_t wide = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    if (magnitude < 0x400) wide = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
    return bit_cast<float>(uint32_t(bits & 0x8000) << 16 | wide);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  JF_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t all = bit_cast<uint32_t>(value);
    const bool nan = (all & 0x7fffffff) > 0x7f800000;
    bits = uint16_t(nan ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16);
#endif
  }

  JF_INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

// Two floats as neighbouring elements of type T. A GPU rounds both in one instruction.
template <class T>
JF_INLINE uint32_t rounded_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
#else
  return T(first).bits | uint32_t(T(second).bits) << 16;
#endif
}

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace jf
