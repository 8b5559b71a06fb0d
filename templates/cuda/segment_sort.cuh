// segment_sort: the stable order of each segment's keys, and rows that follow that order.
#pragma once

#include "cuda/device.cuh"
#include "include/segment_sort.h"

namespace jf {

void segment_sort(Device& device, const SegmentSort& sort);

// Row j of the target is row order[j] of the source, or zeros for -1.
void take_rows(Device& device, const Tensor& order, const Move& move);

// Its adjoint: row j of `move.target` goes back to row order[j] of `move.source`, whose other rows
// become zeros.
void return_rows(Device& device, const Tensor& order, const Move& move);

}  // namespace jf
