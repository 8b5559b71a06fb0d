// row_gather: pick k of group g is a row of sources[g], and becomes row k of targets[g].
#pragma once

#include "cpu/rows.h"

namespace jf {

void row_gather(Device& device, RowChooser choose, TensorList targets, TensorList sources);

}  // namespace jf
