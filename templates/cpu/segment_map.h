// segment_map: the iteration for element i, in whichever segment, writes element i.
#pragma once

#include "cpu/ragged.h"

namespace jf {

// kRun turns at once, as vectors. The last run of a segment goes past its end, which later segments
// overwrite; so short segments cost no mispredicted branch. Returns the first segment that is left.
template <int kRun, class Step, class Context>
JF_INLINE i64 map_in_runs(const Step step, Context context, const i64* starts, i64 segment,
                          i64 limit) {
  const auto hoisted = step.hoist(0);
  for (; starts[segment + 1] + kRun <= limit; ++segment) {
    const i64 start = starts[segment], length = starts[segment + 1] - start;
    i64 done = 0;
    do {
      typename Step::Values values[kRun];
      for (int k = 0; k < kRun; ++k)
        step.compute(context, hoisted, segment, start + done + k, done + k, values[k]);
      for (int k = 0; k < kRun; ++k) step.store(start + done + k, values[k]);
    } while ((done += kRun) < length);
  }
  return segment;
}

template <class Step>
void segment_map(Device& device, const Step& shared, const Ragged& ragged) {
  if (ragged.elements == 0) return;
  const RaggedWork work{ragged, Step::may_overrun ? 8 : 16, 16};
  const i64* const starts = ragged.starts;
  device.run(device.tasks_for(work.cost()), [&](const Task& task) {
    const Cut begin = work.cut(task.index, task.count), end = work.cut(task.index + 1, task.count);
    if (begin.element == end.element) return;
    with_isa([=, &task, step = shared](auto isa) {
      const auto hoisted = step.hoist(0);
      Context<decltype(isa)> context{task.failure};
      for (i64 segment = begin.segment, element = begin.element; element < end.element; ++segment) {
        if constexpr (Step::may_overrun) {
          if (segment == begin.segment + 1) {
            segment = ragged.elements < 3 * ragged.segments
                          ? map_in_runs<4>(step, context, starts, segment, end.element)
                          : map_in_runs<16>(step, context, starts, segment, end.element);
            element = starts[segment];
          }
        }
        const i64 start = starts[segment], last = min(starts[segment + 1], end.element);
        for (; element < last; ++element) {
          typename Step::Values values;
          if (!step.compute(context, hoisted, segment, element, element - start, values)) return;
          step.store(element, values);
        }
      }
    });
  });
}

}  // namespace jf
