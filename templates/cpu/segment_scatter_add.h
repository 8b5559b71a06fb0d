// segment_scatter_add: runs of source rows are added to segments of a target that starts as zeros.
#pragma once

#include "cpu/segments.h"

namespace jf {

// Each of `picks` is `count` of the segments whose rows `starts` gives. Its `from` is the number of
// the first, and a multiple of `count`. `forward` took them out of its source, which now gets their
// sums from its target.
void add_segments(Device& device, const Segments& picks, const Tensor& starts, i64 count,
                  const Move& forward);

}  // namespace jf
