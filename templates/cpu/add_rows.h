// add_rows: each term adds a multiple of one row of a tensor to a row of another.
#pragma once

#include "cpu/device.h"
#include "include/add_rows.h"

namespace jf {

void add_rows(Device& device, std::initializer_list<RowTerms> sums);

}  // namespace jf
