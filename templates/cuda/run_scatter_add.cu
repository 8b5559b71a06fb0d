// Each row of each run is a pick of its own, which the sums of sums.cu take from there.
#include "cuda/run_scatter_add.cuh"

#include "cuda/sums.cuh"

namespace jf {
namespace {

// Padding, and the picks past the last run, go to the unit `nowhere`, which has no row.
JF_KERNEL list_rows_kernel(Faults faults, Segments runs, Spread spread, Picks picks, i64 nowhere,
                           bool repeats) {
  const i64 first = spread.first(), last = spread.last();
  const i64 end = faults.earlier() ? first : max(first, min(last, runs.starts[runs.count]));
  // The sort runs even after a failure, so every entry is written.
  for (i64 pick = end + lane_index(); pick < last; pick += kWarp) {
    picks.units[pick] = nowhere;
    picks.numbers[pick] = 0;
  }
  if (first == end) return;
  Follower<const i64*> follower(runs.starts, runs.count, first);
  for (i64 pick = first + lane_index(); pick < end; pick += kWarp) {
    const i64 run = follower.find(pick), position = pick - runs.starts[run];
    const bool pads = runs.copied && position >= runs.copied[run];
    picks.units[pick] = pads ? nowhere : runs.froms[run] + position;
    picks.numbers[pick] = repeats ? run : pick;
  }
}

}  // namespace

void add_runs(Device& device, const Segments& runs, const Move& forward, bool repeats) {
  const Tensor& target = forward.source;
  if (target.numel() == 0) return;
  // Runs that were summed have at most as many rows as the tensor that they lie in.
  Tensor source = forward.target;
  source.rows = runs.count == 0 ? 0 : repeats ? target.rows : source.rows;
  SumPlan plan = plan_sums(device, as_list(target), as_list(source));
  const i64 nowhere = plan.units++;
  const Picks picks{device.scratch<u64>(plan.picks), device.scratch<u64>(plan.picks)};
  if (plan.picks) {
    const Spread spread = device.spread(plan.picks, kWarp * 4);
    device.launch(Checks::No, list_rows_kernel, spread.blocks(), runs, spread, picks, nowhere,
                  repeats);
  }
  add_picks(device, plan, picks);
}

}  // namespace jf
