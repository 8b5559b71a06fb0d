// clear: zeros for the elements before `first` and from `last` on, which no later store reaches.
#pragma once

#include "cuda/device.cuh"

namespace jf {

template <class Step>
JF_KERNEL clear_kernel(Faults faults, const __grid_constant__ Step step, char* data, i64 count,
                       int element_bytes) {
  if (faults.earlier()) return;
  typename Step::Values kept;
  computed(faults, 0, step, lift_for_block(step), kept, i64{0});
  const i64 skipped = kept.last - kept.first;
  with_word(element_bytes, [&](auto word) {
    for (i64 at = thread_index(); at < count - skipped; at += grid_threads()) {
      reinterpret_cast<decltype(word)*>(data)[at < kept.first ? at : at + skipped] = word;
    }
  });
}

template <class Step>
void clear(Device& device, const Step& step, const Tensor& target) {
  if (const i64 count = target.numel()) {
    device.launch(Checks::No, clear_kernel<Step>, device.blocks_for(count), step, target.data, count,
                  int(bytes_of(target.dtype)));
  }
}

}  // namespace jf
