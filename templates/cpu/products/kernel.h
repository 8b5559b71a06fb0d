// All that a tiled step's kernel needs, besides the vectors of cpu/simd/targets.h.
#pragma once

#include "cpu/products/group.h"
#include "cpu/products/scattered.h"
