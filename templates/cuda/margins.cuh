// The elements of a tensor before `first` and from `last` on, which no store reaches.
#pragma once

#include "cuda/device.cuh"

namespace jf {

struct Margins {
  char* data;
  i64 bytes;
  int element_bytes;

  explicit Margins(const Tensor& target)
      : data(target.data),
        bytes(target.numel() * bytes_of(target.dtype)),
        element_bytes(bytes_of(target.dtype)) {}

  // Often there is nothing to clear, which only a kernel can tell.
  int blocks(const Device& device) const {
    return device.one_wave(ceil_div(bytes, 64 * kThreads), 3);
  }

  // For every thread of the grid.
  JF_DEVICE void clear(i64 first, i64 last) const {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 threads = i64(gridDim.x) * blockDim.x;
    const i64 before = first * element_bytes, skipped = last * element_bytes - before;
    with_word(word_bytes(uintptr_t(data), before, skipped, bytes), [&](auto word) {
      constexpr i64 kSize = sizeof(word);
#pragma unroll 1
      for (i64 at = thread * kSize; at < bytes - skipped; at += threads * kSize) {
        *reinterpret_cast<decltype(word)*>(data + (at < before ? at : at + skipped)) = word;
      }
    });
  }
};

}  // namespace jf
