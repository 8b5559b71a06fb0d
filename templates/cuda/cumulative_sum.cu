// A warp takes a run of one row. If rows have several, a first launch sums each run, and in the
// second each warp adds up the runs before its own. The runs depend on the sizes alone, so floats
// are reproducible to the bit.
#include "cuda/cumulative_sum.cuh"

namespace jf {
namespace {

constexpr i64 kShortestRun = 1024, kMostRuns = 4096;
constexpr int kInFlight = 4;

struct Runs {
  i64 size, per_row;
  void* sums;
  bool stores;
};

template <class Sum>
JF_DEVICE Sum running_sum(Sum value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Sum lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

template <class Sum>
JF_DEVICE Sum last_lane(Sum value) {
  return __shfl_sync(kAllLanes, value, kWarp - 1);
}

template <class T, class Sum>
JF_KERNEL cumulative_sum_kernel(Faults faults, CumulativeSum job, Runs runs) {
  if (faults.earlier()) return;
  Sum* const sums = static_cast<Sum*>(runs.sums);
  for (i64 unit = warp_index(); unit < job.rows * runs.per_row; unit += grid_threads() / kWarp) {
    const i64 row = unit / runs.per_row, run = unit - row * runs.per_row;
    const i64 first = run * runs.size, last = min(first + runs.size, job.steps);
    Sum sum = 0;
    if (!runs.stores) {
      for (i64 step = first + lane_index(); step < last; step += kWarp)
        sum += Sum(*job.from<T>(row, step));
      sum = running_sum(sum);
      if (lane_index() == kWarp - 1) sums[unit] = sum;
      continue;
    }
    if (run == 0 && lane_index() == 0) job.store_empty_sum<T>(row);
    for (i64 before = lane_index(); before < run; before += kWarp) sum += sums[unit - run + before];
    if (run) sum = last_lane(running_sum(sum));
    for (i64 round = first; round < last; round += kWarp * kInFlight) {
      Sum values[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const i64 step = round + k * kWarp + lane_index();
        values[k] = step < last ? Sum(*job.from<T>(row, step)) : 0;
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (round + k * kWarp >= last) break;
        const i64 step = round + k * kWarp + lane_index();
        const Sum through = sum + running_sum(values[k]);
        if (step < last) *job.to<T>(row, step) = T(through);
        sum = last_lane(through);
      }
    }
  }
}

}  // namespace

void cumulative_sum(Device& device, const CumulativeSum& job) {
  if (job.rows == 0) return;
  const i64 size = max<i64>(ceil_div(job.steps, kShortestRun * kMostRuns), 1) * kShortestRun;
  const i64 per_row = max<i64>(ceil_div(job.steps, size), 1);
  job.with_types([&](auto element, auto sum) {
    using Sum = decltype(sum);
    Sum* const sums = per_row > 1 ? device.scratch<Sum>(job.rows * per_row) : nullptr;
    for (const bool stores : {false, true}) {
      if (!stores && !sums) continue;
      device.launch(Checks::No, cumulative_sum_kernel<decltype(element), Sum>,
                    device.blocks_for(job.rows * per_row * kWarp), job,
                    Runs{size, per_row, sums, stores});
    }
  });
}

}  // namespace jf
