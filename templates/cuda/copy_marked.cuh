// copy_marked: the rows whose bit is set, laid end to end.
#pragma once

#include "cuda/device.cuh"

namespace jf {

// `starts` has the marks before each word, and then all.
void copy_marked(Device& device, const Tensor& marks, const Tensor& starts,
                 std::initializer_list<Move> moves);

}  // namespace jf
