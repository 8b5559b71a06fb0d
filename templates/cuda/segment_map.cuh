// segment_map: the iteration for element i, in whichever segment, writes element i.
#pragma once

#include "cuda/device.cuh"
#include "include/ragged.h"

namespace jf {

template <class Step>
JF_KERNEL segment_map_kernel(Faults faults, const __grid_constant__ Step step, Ragged ragged,
                             Spread spread) {
  if (faults.earlier()) return;
  const auto hoisted = lift_for_block(step);
  const i64 first = spread.first(), last = spread.last();
  if (first == last) return;
  Follower<const i64*> segments(ragged.starts, ragged.segments, first);
  for (i64 element = first + lane_index(); element < last; element += kWarp) {
    const i64 segment = segments.find(element), position = element - ragged.starts[segment];
    typename Step::Values values;
    if (!computed(faults, element, step, hoisted, values, segment, element, position)) return;
    step.store(element, values);
  }
}

template <class Step>
void segment_map(Device& device, const Step& step, const Ragged& ragged) {
  if (ragged.elements == 0) return;
  const Spread spread = device.spread(ragged.elements, 4 * kWarp);
  device.launch(Checks::Yes, segment_map_kernel<Step>, spread.blocks(), step, ragged, spread);
}

}  // namespace jf
