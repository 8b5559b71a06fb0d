// scan: the prefix sums of lengths, from 0 to their total.
#pragma once

#include "cpu/device.h"

namespace jf {

// Sums lengths without a test per addition: none is negative, so the first sum that is too large
// has its top bit set.
struct LengthSum {
  u64 sum = 0, seen = 0;

  JF_INLINE void add(i64 length) { seen |= sum += length; }
  i64 saturated() const { return seen >> 63 ? INT64_MAX : sum; }
};

template <class Step>
void scan(Device& device, const Step& step, i64 count, const Tensor& result) {
  i64* const starts = result.as<i64>();
  const i64 tasks = device.tasks_for(count * 8);
  const auto write = [&](const Task& task, i64 first, i64 last, i64 base) {
    LengthSum running{u64(base)};
    for_each_computed(step, task.failure, first, last, [&](const Step&, i64 index, auto& values) {
      starts[index] = running.sum;
      running.add(values.length);
    });
    return running.saturated();
  };
  i64* const sums = device.call.host_array<i64>(tasks + 1);
  const auto sum = [&](const Task& task, i64 first, i64 last) {
    LengthSum running;
    for_each_computed(step, task.failure, first, last,
                      [&](const Step&, i64, auto& values) { running.add(values.length); });
    return running.saturated();
  };
  device.run(tasks, [&](const Task& task) {
    const i64 first = task.first(count), last = task.last(count);
    sums[task.index + 1] = tasks == 1 ? write(task, first, last, 0) : sum(task, first, last);
  });
  sums[0] = 0;
  for (i64 task = 0; task < tasks; ++task) sums[task + 1] = saturating_add(sums[task], sums[task + 1]);
  device.check_total(step, starts[count] = sums[tasks]);
  if (tasks == 1) return;
  device.run(tasks, [&](const Task& task) {
    write(task, task.first(count), task.last(count), sums[task.index]);
  });
}

}  // namespace jf
