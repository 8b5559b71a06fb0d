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

// Each task needs the sum of all before it. A first pass finds those, shared among all tasks; it
// leaves out the last task's part, whose sum none needs. `note` sees each iteration's values once.
template <class Step, class Note>
void run_scan(Device& device, const Step& step, i64 count, i64* starts, Note note) {
  const i64 tasks = device.tasks_for(count * 8);
  i64* const sums = device.call.host_array<i64>(tasks * tasks);  // [part * tasks + piece]
  Failure earlier;
  if (tasks > 1) {
    earlier = device.attempt(tasks, [&](const Task& task) {
      for (i64 part = 0; part + 1 < tasks; ++part) {
        const i64 begin = task.share(count, part), size = task.share(count, part + 1) - begin;
        LengthSum running;
        for_each_computed(step, task.failure, begin + task.first(size), begin + task.last(size),
                          [&](const Step&, i64, auto& values) { running.add(values.length); });
        sums[part * tasks + task.index] = running.saturated();
      }
    });
  }
  // After a failure there, one task finds the first.
  device.run(earlier ? 1 : tasks, [&](const Task& task) {
    i64 base = 0;
    for (i64 piece = 0; piece < task.index * tasks; ++piece)
      base = saturating_add(base, sums[piece]);
    LengthSum running{u64(base)};
    for_each_computed(step, task.failure, task.first(count), task.last(count),
                      [&running, starts, note](const Step& local, i64 index, auto& values) {
                        starts[index] = running.sum;
                        local.store(index, values);
                        note(index, values);
                        running.add(values.length);
                      });
    if (task.index + 1 == task.count) starts[count] = running.saturated();
  });
  device.check_total(step, starts[count]);
}

template <class Step>
void scan(Device& device, const Step& step, i64 count, const Tensor& starts) {
  run_scan(device, step, count, starts.as<i64>(), [](i64, auto&) {});
}

inline i64 wait_for_total(Device&, const Tensor& starts) {
  return starts.as<i64>()[starts.rows - 1];
}

}  // namespace jf
