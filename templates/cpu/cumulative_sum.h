// cumulative_sum: running sums along each row, in the tensor's own dtype.
#pragma once

#include "cpu/device.h"
#include "include/cumulative_sum.h"

namespace jf {

void cumulative_sum(Device& device, const CumulativeSum& sum);

}  // namespace jf
