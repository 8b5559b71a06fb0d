// row_scatter_add: row k of sources[g] is added to a row of targets[g], which starts as zeros.
#pragma once

#include "cpu/rows.h"

namespace jf {

void row_scatter_add(Device& device, RowChooser choose, TensorList targets, TensorList sources);

}  // namespace jf
