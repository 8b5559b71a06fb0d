#include "cuda/sort.cuh"

#ifndef JF_EMULATED
#include <cub/device/device_radix_sort.cuh>
#endif

namespace jf {

Picks sort_picks(Device& device, const Picks& picks, i64 count, int unit_bits) {
  if (count < 2 || unit_bits == 0) return picks;
  const Picks sorted{device.scratch<u64>(count), device.scratch<u64>(count)};
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    device.check(cub::DeviceRadixSort::SortPairs(scratch, bytes, picks.units, sorted.units,
                                                 picks.numbers, sorted.numbers, count, 0, unit_bits,
                                                 device.stream()));
  };
  sort(nullptr);  // only tells the size of the scratch memory
  sort(device.scratch<char>(bytes));
  return sorted;
}

}  // namespace jf
