// map: iteration i writes element i.
#pragma once

#include "cpu/device.h"

namespace jf {

template <class Step>
void map(Device& device, const Step& step, i64 count) {
  device.run(device.tasks_for(saturating_mul(count, 16)), [&](const Task& task) {
    for_each_computed(
        step, task.failure, task.first(count), task.last(count),
        [](const Step& local, i64 index, auto& values) { local.store(index, values); });
  });
}

}  // namespace jf
