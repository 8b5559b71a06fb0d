// segment_copy: runs of rows, laid end to end in the order of the loop.
#pragma once

#include "cuda/segments.cuh"

namespace jf {

void copy_segments(Device& device, const Segments& segments, std::initializer_list<Move> moves,
                   Number fill = 0);

}  // namespace jf
