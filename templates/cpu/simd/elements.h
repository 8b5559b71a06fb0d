// Single elements, as the kernels of every target use them.
#pragma once

#include "include/tensor.h"

namespace jf {

// Stands for a floating dtype that is told at run time.
struct AnyFloat {};

// In a variant for rows of T: the elements of a tensor that has the precision of the arithmetic.
template <class T>
using Widened = std::conditional_t<std::is_same_v<T, AnyFloat>, AnyFloat, float>;

[[gnu::pure]] double read_float(const char* data, DType dtype, i64 at);
void write_float(char* data, DType dtype, i64 at, double value);

// How many iterations ahead a row is prefetched. They are unsigned, so that what is computed from
// them wraps: nothing has checked the indices there.
constexpr u64 kAhead = 16, kGatherAhead = 32;

// An index that is read ahead of its loop: any position will do.
template <class... Ts>
JF_INLINE u64 look_ahead(const Array<Ts...>& indices, u64 at) {
  return JF_LIKELY(at < u64(indices.extent)) ? indices[at] : 0;
}

}  // namespace jf
