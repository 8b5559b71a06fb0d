// clear: zeros for the elements before `first` and from `last` on, which no later store reaches.
#pragma once

#include "cuda/device.cuh"

namespace jf {

template <class Step>
JF_KERNEL clear_kernel(Faults faults, const __grid_constant__ Step step, char* data, i64 bytes,
                       int element_bytes) {
  if (faults.earlier()) return;
  typename Step::Values kept;
  computed(faults, 0, step, lift_for_block(step), kept, i64{0});
  const i64 first = kept.first * element_bytes, skipped = kept.last * element_bytes - first;
  with_word(word_bytes(uintptr_t(data), first, skipped, bytes), [&](auto word) {
    constexpr i64 kSize = sizeof(word);
    for (i64 at = thread_index() * kSize; at < bytes - skipped; at += grid_threads() * kSize) {
      *reinterpret_cast<decltype(word)*>(data + (at < first ? at : at + skipped)) = word;
    }
  });
}

template <class Step>
void clear(Device& device, const Step& step, const Tensor& target) {
  const i64 element_bytes = bytes_of(target.dtype), bytes = target.numel() * element_bytes;
  if (bytes == 0) return;
  // Often there is nothing to clear, which only the kernel can tell.
  const int blocks = device.one_wave(ceil_div(bytes, 64 * kThreads), 3);
  device.launch(Checks::No, clear_kernel<Step>, blocks, step, target.data, bytes,
                int(element_bytes));
}

}  // namespace jf
