// add_up: the sum of two tensors or lists, element by element, whatever their shapes.
#pragma once

#include "cpu/device.h"

namespace jf {

void add_up(Device& device, TensorList target, TensorList first, TensorList second);

}  // namespace jf
