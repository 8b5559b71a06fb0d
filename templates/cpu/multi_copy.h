// multi_copy: runs from several tensors, laid end to end in one tensor or in several.
#pragma once

#include "cpu/device.h"
#include "include/multi_copy.h"

namespace jf {

inline Ints wait_for_totals(Device&, const Tensor& totals) {
  return {totals.as<i64>(), totals.rows, true};
}

// Rows of a packed tensor that follow its last run are zeros.
void pack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose);

// Its adjoint: each row of a loose tensor is the sum of the packed rows that stand for it.
void unpack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose);

}  // namespace jf
