// clear: zeros for the elements before `first` and from `last` on, which no later store reaches.
#pragma once

#include "cpu/device.h"

namespace jf {

template <class Step>
void clear(Device& device, const Step& step, const Tensor& target) {
  const i64 size = bytes_of(target.dtype);
  const auto zero = [&](i64 first, i64 last) {
    const i64 bytes = (last - first) * size;
    if (bytes == 0) return;
    device.run(device.tasks_for(bytes), [&](const Task& task) {
      memset(target.data + first * size + task.first(bytes), 0, task.last(bytes) - task.first(bytes));
    });
  };
  Failure none;
  for_each_computed(step, none, 0, 1, [&](const Step&, i64, const auto& kept) {
    zero(0, kept.first);
    zero(kept.last, target.numel());
  });
}

}  // namespace jf
