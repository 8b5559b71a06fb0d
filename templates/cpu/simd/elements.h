// Single elements, as the kernels of every target use them.
#pragma once

#include "include/tensor.h"

namespace jf {

template <class... Ts>
JF_INLINE i64 extent_of(const Array<Ts...>& array) {
  return array.extent;
}
inline i64 extent_of(const Tensor& tensor) { return tensor.numel(); }

// Stands for a floating dtype that is told at run time.
struct AnyFloat {};

// In a variant for rows of T: the elements of a tensor that has the precision of the arithmetic.
template <class T>
using Widened = std::conditional_t<std::is_same_v<T, AnyFloat>, AnyFloat, float>;

[[gnu::pure]] double read_float(const char* data, DType dtype, i64 at);
void write_float(char* data, DType dtype, i64 at, double value);

JF_INLINE bool lies_within(u64 first, u64 count, u64 extent) {
  return first <= extent && count <= extent - first;
}

// Converts `count` entries from `first` on. Any position will do: outside the tensor they are
// zeros.
template <class T>
void read_entries(const char* data, DType dtype, i64 extent, u64 first, i64 count, T* entries);

// How many iterations ahead a row is prefetched. They are unsigned, so that what is computed from
// them wraps: nothing has checked the indices there.
constexpr u64 kAhead = 16, kGatherAhead = 16;

// An index that is read ahead of its loop: any position will do.
template <class... Ts>
JF_INLINE u64 look_ahead(const Array<Ts...>& indices, u64 at) {
  return JF_LIKELY(at < u64(indices.extent)) ? indices[at] : 0;
}

JF_INLINE u64 look_ahead(const Ints& list, u64 at) {
  return JF_LIKELY(at < u64(list.size)) ? list[at] : 0;
}

}  // namespace jf
