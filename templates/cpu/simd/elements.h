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

// A tensor of indices, read ahead of its loop: any position will do.
class Lookahead {
 public:
  JF_INLINE Lookahead(const Tensor& tensor) : indices_(tensor), size_(tensor.numel()) {}

  JF_INLINE u64 operator[](u64 at) const { return JF_LIKELY(at < size_) ? indices_[at] : 0; }

 private:
  IndexArray indices_;
  u64 size_;
};

// Integers are summed in 128 bits, so whether a sum overflows does not depend on its order.
JF_INLINE i64 saturated(__int128 sum) {
  return sum == i64(sum) ? i64(sum) : sum < 0 ? INT64_MIN : INT64_MAX;
}

}  // namespace jf
