// distinct: the positions of some keys, grouped by their values.
#pragma once

#include "cpu/device.h"
#include "include/distinct.h"

namespace jf {

void distinct(Device& device, const Distinct& groups);

}  // namespace jf
