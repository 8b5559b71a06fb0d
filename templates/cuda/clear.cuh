// clear: zeros for the margins of a tensor, which no later store reaches.
#pragma once

#include "cuda/margins.cuh"

namespace jf {

template <class Step>
JF_KERNEL clear_kernel(Faults faults, const __grid_constant__ Step step, Margins margins) {
  if (faults.earlier()) return;
  typename Step::Values kept;
  computed(faults, 0, step, lift_for_block(step), kept, i64{0});
  margins.clear(kept.first, kept.last);
}

template <class Step>
void clear(Device& device, const Step& step, const Tensor& target) {
  const Margins margins(target);
  if (margins.bytes == 0) return;
  device.launch(Checks::No, clear_kernel<Step>, margins.blocks(device), step, margins);
}

}  // namespace jf
