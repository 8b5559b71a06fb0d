// cumulative_sum: running sums along each row, in the tensor's own dtype.
#pragma once

#include "cuda/device.cuh"
#include "include/cumulative_sum.h"

namespace jf {

void cumulative_sum(Device& device, const CumulativeSum& sum);

}  // namespace jf
