// row_scatter_add: row k of sources[g] is added to a row of targets[g], which starts as zeros.
#pragma once

#include "cuda/sums.cuh"

namespace jf {

template <class Step>
JF_KERNEL choose_rows_kernel(Faults faults, const __grid_constant__ Step step, Tiles tiles,
                             const SumJob* jobs, Picks picks) {
  const bool failed = faults.earlier();
  tiles.for_runs([&](i64 group, i64 first, i64 last) {
    const SumJob& job = jobs[group];
    const auto hoisted = failed ? typename Step::Hoisted{} : step.hoist(group);
    for (i64 k = first + lane_index(); k < min(last, job.picks); k += kWarp) {
      const i64 pick = job.first_pick + k;
      typename Step::Values values;
      const bool passed = !failed && computed(faults, pick, step, hoisted, values, group, k);
      // The sort runs even after a failure, so every entry is written.
      picks.units[pick] = job.first_unit + (passed && job.width ? values.row : 0);
      picks.numbers[pick] = pick;
    }
  });
}

template <class Step>
void row_scatter_add(Device& device, const Step& step, TensorList targets, TensorList sources) {
  const SumPlan plan = plan_sums(device, targets, sources);
  const Picks picks{device.scratch<u64>(plan.picks), device.scratch<u64>(plan.picks)};
  if (plan.picks) {
    const Tiles tiles = cut_tiles(device, sources.size, [&](i64 g) { return sources[g].rows; });
    device.launch(Checks::Yes, choose_rows_kernel<Step>, tiles.spread.blocks(), step, tiles,
                  plan.jobs, picks);
  }
  add_picks(device, plan, picks);
}

}  // namespace jf
