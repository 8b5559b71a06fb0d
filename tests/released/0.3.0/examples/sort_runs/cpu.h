#pragma once

#include <algorithm>

namespace patterns {

template <class Step>
void sort_runs(jf::Device& device, const Step& step, jf::i64 count, const jf::Tensor& source,
               const jf::Tensor& target) {
  jf::dispatch(jf::among<int32_t, int64_t>(source), [&](auto id) {
    using Id = decltype(id);
    device.run(device.tasks_for(source.numel() * 64), [&](const jf::Task& task) {
      jf::for_each_computed(step, task.failure, task.first(count), task.last(count),
                            [&](const Step&, jf::i64, auto& values) {
                              Id* const run = target.as<Id>() + values.first;
                              std::copy_n(source.as<Id>() + values.first, values.length, run);
                              std::sort(run, run + values.length);
                            });
    });
  });
}

}  // namespace patterns
