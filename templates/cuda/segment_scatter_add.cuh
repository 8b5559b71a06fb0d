// segment_scatter_add: runs of source rows are added to segments of a target that starts as zeros.
#pragma once

#include "cuda/segments.cuh"
#include "cuda/sums.cuh"

namespace jf {

// Each of `picks` has the number of its target segment, whose rows `starts` gives, as its `from`.
void add_segments(Device& device, const Segments& picks, const Tensor& starts, const Move& move);

}  // namespace jf
