// The operands of a partition, on any device.
#pragma once

#include "include/tensor.h"

namespace jf {

// Where each iteration of a loop starts in the next loop. One that the YAML leaves out runs once.
struct Starts {
  const i64* table;
  i64 total;

  JF_INLINE i64 operator[](i64 index) const { return table ? table[index] : index ? total : 0; }
};

// Elements lie in segments, and segments in groups. Any of the tensors may be absent.
struct Partition {
  i64 groups, segments, elements, buckets;
  Tensor segment_starts{}, element_starts{};
  Tensor counts{};        // [buckets, segments]
  Tensor destinations{};  // where each element went
  Tensor chosen{};        // each element's bucket

  Starts first_segments() const { return {segment_starts.as<i64>(), segments}; }
  Starts first_elements() const { return {element_starts.as<i64>(), elements}; }
};

// Where each group starts among the elements.
struct GroupStarts {
  Starts first_segments, first_elements;

  JF_INLINE i64 operator[](i64 group) const { return first_elements[first_segments[group]]; }
};

}  // namespace jf
