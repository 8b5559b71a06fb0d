// add_rows is the CPU's alone: see Device::kAddsRows.
#pragma once

#include "cuda/device.cuh"
#include "include/add_rows.h"

namespace jf {

// A host program names it, under a condition that is false when it is compiled.
void add_rows(Device& device, std::initializer_list<RowTerms> sums);

}  // namespace jf
