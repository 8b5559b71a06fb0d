// The operands of a cumulative sum, on any device.
#pragma once

#include "include/dispatch.h"

namespace jf {

// In each row, step k adds the source's element at `from(k)` and stores the sum at `to(k)`.
struct CumulativeSum {
  char* target;
  const char* source;
  DType dtype;
  i64 rows, source_width, target_width;
  i64 steps, direction, first_from, first_to;
  i64 empty_sum;  // where a row has a sum of nothing, or -1

  // Target element j sums the source before element j + shift or, if `backward`, from it on.
  CumulativeSum(const Tensor& into, const Tensor& of, i64 row_count, bool backward, i64 shift)
      : target(into.data), source(of.data), dtype(of.dtype), rows(into.numel() ? row_count : 0) {
    source_width = rows ? of.numel() / rows : 0;
    target_width = rows ? into.numel() / rows : 0;
    steps = max<i64>(backward ? source_width - shift : target_width + shift - 1, 0);
    direction = backward ? -1 : 1;
    first_from = backward ? source_width - 1 : 0;
    first_to = backward ? source_width - 1 - shift : 1 - shift;
    empty_sum = steps == target_width ? -1 : backward ? target_width - 1 : 0;
  }

  template <class T>
  JF_INLINE const T* from(i64 row, i64 step) const {
    return reinterpret_cast<const T*>(source) + row * source_width + first_from + step * direction;
  }

  template <class T>
  JF_INLINE T* to(i64 row, i64 step) const {
    return reinterpret_cast<T*>(target) + row * target_width + first_to + step * direction;
  }

  template <class T>
  JF_INLINE void store_empty_sum(i64 row) const {
    if (empty_sum >= 0) reinterpret_cast<T*>(target)[row * target_width + empty_sum] = T(0);
  }

  // Calls `use(element, sum)` with values of the two types. Integers are unsigned, and so wrap.
  template <class Use>
  void with_types(Use use) const {
    if (dtype > DType::Uint64) {
      return among_reals(dtype).choose([&](auto real) { use(real, double{}); });
    }
    const i64 bytes = bytes_of(dtype);
    if (bytes == 8) return use(u64{}, u64{});
    if (bytes == 4) return use(uint32_t{}, uint32_t{});
    bytes == 2 ? use(uint16_t{}, uint32_t{}) : use(uint8_t{}, uint32_t{});
  }
};

}  // namespace jf
