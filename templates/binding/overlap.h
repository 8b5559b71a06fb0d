// Whether two tensors may share memory.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include "include/base.h"

namespace jf {

// From a tensor's first byte to its last, with any gaps. Empty for one with no elements in memory.
struct Footprint {
  uintptr_t begin = 0, end = 0;

  explicit Footprint(AtenTensorHandle tensor) {
    bool defined;
    int32_t layout, dtype;
    i64 dim, *sizes, *strides, last = 0;
    const void* data;
    if (aoti_torch_is_defined(tensor, &defined) || !defined) return;
    if (aoti_torch_get_layout(tensor, &layout) || layout != aoti_torch_layout_strided()) return;
    if (aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_get_dim(tensor, &dim) ||
        aoti_torch_get_sizes(tensor, &sizes) || aoti_torch_get_strides(tensor, &strides) ||
        torch_get_const_data_ptr(tensor, &data) || !data) {
      return;
    }
    for (i64 d = 0; d < dim; ++d) {
      if (sizes[d] == 0) return;
      last += (sizes[d] - 1) * strides[d];
    }
    begin = uintptr_t(data);
    end = begin + (last + 1) * aoti_torch_dtype_element_size(dtype);
  }

  bool overlaps(const Footprint& other) const { return begin < other.end && other.begin < end; }
};

}  // namespace jf
