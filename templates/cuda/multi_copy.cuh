// multi_copy: runs from several tensors, laid end to end in one tensor or in several.
#pragma once

#include "cuda/scan.cuh"
#include "include/multi_copy.h"

namespace jf {

Ints wait_for_totals(Device& device, const Tensor& totals);

// Rows of a packed tensor that follow its last run are zeros.
void pack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose);

// Its adjoint: each row of a loose tensor is the sum of the packed rows that stand for it.
void unpack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose);

// Here the runs are always scanned, and left to pack_runs().
template <class Step>
bool copy_or_scan(Device& device, const Step& step, i64 count, const Tensor& starts, i64,
                  const Move&) {
  scan(device, step, count, starts);
  return false;
}

}  // namespace jf
