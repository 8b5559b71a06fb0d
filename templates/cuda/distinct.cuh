// distinct: the positions of some keys, grouped by their values.
#pragma once

#include "cuda/device.cuh"
#include "include/distinct.h"

namespace jf {

void distinct(Device& device, const Distinct& groups);

}  // namespace jf
