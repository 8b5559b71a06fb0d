#pragma once

namespace patterns {

// A thread sorts a run by insertion, which suits the short bags of recommendation models.
template <class Step, class Id>
JF_KERNEL sort_runs_kernel(jf::Faults faults, Step step, jf::i64 count, const Id* source,
                           Id* target) {
  if (faults.earlier()) return;
  const auto hoisted = jf::lift_for_block(step);
  for (jf::i64 i = jf::thread_index(); i < count; i += jf::grid_threads()) {
    typename Step::Values values;
    if (!jf::computed(faults, i, step, hoisted, values, i)) return;
    Id* const run = target + values.first;
    for (jf::i64 next = 0; next < values.length; ++next) {
      const Id id = source[values.first + next];
      jf::i64 at = next;
      for (; at > 0 && run[at - 1] > id; --at) run[at] = run[at - 1];
      run[at] = id;
    }
  }
}

template <class Step>
void sort_runs(jf::Device& device, const Step& step, jf::i64 count, const jf::Tensor& source,
               const jf::Tensor& target) {
  if (count == 0) return;
  jf::dispatch(jf::among<int32_t, int64_t>(source), [&](auto id) {
    using Id = decltype(id);
    device.launch(jf::Checks::Yes, sort_runs_kernel<Step, Id>, device.blocks_for(count), step,
                  count, source.as<Id>(), target.as<Id>());
  });
}

}  // namespace patterns
