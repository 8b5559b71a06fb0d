// Division by a number that stays the same: x / y is x * scale_for(y) * scaled_reciprocal(y).
//
// A plain reciprocal would overflow for a subnormal y, and lose bits for a huge one. So a power of
// two brings those into range. It makes x overflow or underflow only if the quotient does too.
#pragma once

#include "cuda/platform.cuh"

namespace jf::teams {

template <class T>
JF_DEVICE T scale_for(T divisor) {
  constexpr T kLeastNormal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
  const T size = ::fabs(divisor);
  return size < kLeastNormal ? T(0x1p64) : size > 1 / kLeastNormal ? T(0.25) : T(1);
}

template <class T>
JF_DEVICE T scaled_reciprocal(T divisor) {
  return 1 / (divisor * scale_for(divisor));
}

}  // namespace jf::teams
