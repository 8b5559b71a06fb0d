// mark: a bit for each iteration, which is its `length` of 0 or 1.
#pragma once

#include "cpu/device.h"

namespace jf {

// Of 64 bytes that are each 0 or 1. The product gathers eight of them in its highest byte.
JF_INLINE u64 as_bits(const uint8_t* flags) {
  u64 word = 0;
  for (int at = 0; at < 64; at += 8) {
    u64 eight;
    memcpy(&eight, flags + at, 8);
    word |= eight * 0x0102040810204080 >> 56 << at;
  }
  return word;
}

template <class Step>
void mark(Device& device, const Step& step, i64 count, const Tensor& marks) {
  constexpr i64 kWords = IntegerTile::kSize / 64;
  device.run(device.tasks_for(saturating_mul(count, 16)), [&](const Task& task) {
    for (i64 word = task.first(marks.rows), last = task.last(marks.rows); word < last;) {
      const i64 words = min(kWords, last - word), first = word * 64;
      uint8_t flags[kWords * 64] = {};
      const auto note = [&flags, first](const Step& local, i64 index, auto& values) {
        flags[index - first] = uint8_t(values.length);
        local.store(index, values);
      };
      if (!for_each_computed(step, task.failure, first, min(first + words * 64, count), note)) return;
      for (i64 k = 0; k < words; ++k) marks.as<u64>()[word++] = as_bits(flags + k * 64);
    }
  });
}

}  // namespace jf
