// Work that comes in groups, such as the tensors of a list, cut into tiles for one launch.
#pragma once

#include "cuda/device.cuh"

namespace jf {

// A tile has kRounds items for each lane of a warp, all of one group.
struct Tiles {
  static constexpr int kRounds = 4, kItems = kWarp * kRounds;

  const i64* starts;  // the tiles before each group, and then all
  i64 groups;
  Spread spread;

  // Calls `use(group, first, last)` for each run of one group's items that falls to this warp.
  template <class Use>
  JF_DEVICE void for_runs(Use use) const {
    const i64 last = spread.last();
    i64 tile = spread.first();
    if (tile == last) return;
    for (i64 group = warp_search(starts, groups - 1, tile);;) {
      const i64 end = min(starts[group + 1], last);
      use(group, (tile - starts[group]) * kItems, (end - starts[group]) * kItems);
      if ((tile = end) == last) return;
      group = gallop(starts, group + 1, groups - 1, tile);
    }
  }
};

template <class Count>
Tiles cut_tiles(Device& device, i64 groups, Count items_of) {
  i64* const starts = device.call.host_array<i64>(groups + 1);
  starts[0] = 0;
  for (i64 group = 0; group < groups; ++group) {
    starts[group + 1] = starts[group] + ceil_div(items_of(group), Tiles::kItems);
  }
  return {device.upload(starts, groups + 1), groups, device.spread(starts[groups], 1)};
}

}  // namespace jf
