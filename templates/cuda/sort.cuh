// A stable sort of pairs. It has a file to itself, as CUB's sort is slow to compile.
#pragma once

#include "cuda/device.cuh"

namespace jf {

// Pick numbers[k] belongs to unit units[k].
struct Picks {
  u64 *units, *numbers;
};

// By unit, which is below 2^unit_bits.
Picks sort_picks(Device& device, const Picks& picks, i64 count, int unit_bits);

}  // namespace jf
