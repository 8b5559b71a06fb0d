// distinct: the positions of some keys, grouped by their values.
#pragma once

#include "include/tensor.h"

namespace jf {

struct Distinct {
  Tensor keys;
  i64 bound;  // all keys are from 0 to below it, or it is -1
  // All of these are int64. count[0] values are distinct, and `values` starts with them, ascending.
  // Value u is at the positions order[starts[u]] to order[starts[u + 1] - 1], which ascend too.
  // Past the count, `values` has zeros and `starts`, which has one more entry, the number of keys.
  Tensor count, values, starts, order;
};

using AnyKeys = Array<int64_t, int32_t, int16_t, int8_t, uint8_t, uint16_t, uint32_t>;

}  // namespace jf
