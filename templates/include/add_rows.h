// The operands of add_rows.
#pragma once

#include "include/tensor.h"

namespace jf {

// Term t adds `weights[t] * source[picks[t]]` to `target[keys[t] - 1]`, which starts as zeros. One
// that names no row adds nothing. Both tensors have one dtype, which is not float64.
struct RowTerms {
  Tensor target, source;  // with no target, nothing is done
  i64 width;
  Tensor keys, picks;  // int64
  Tensor weights;      // float64, and all 1 if it is absent
};

}  // namespace jf
