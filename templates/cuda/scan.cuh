// scan: the prefix sums of lengths, from 0 to their total.
//
// In the first half each warp computes its run of lengths, and their sum. In the second it adds up
// the sums before its own, and turns its lengths into starts. One block does both in one launch.
#pragma once

#include "cuda/device.cuh"

namespace jf {

struct ScanJob {
  static constexpr int kRounds = 8;        // in a warp's shortest run
  static constexpr int kMostWarps = 4096;  // every block reads the sums of all before it

  Spread spread;
  i64* starts;
  i64* sums;    // by warp
  i64* froms;   // for segments
  i64* copied;  // for padded segments
  bool measures, accumulates;
};

// What a scan keeps besides the starts.
enum class Keeps { Nothing, Froms, Padding };

template <Keeps kKeeps, class Step>
JF_DEVICE void measure_run(const Faults& faults, const Step& step, const ScanJob& job) {
  i64 sum = 0;
  if (job.spread.items) {
    const auto lifted = lift_for_block(step);
    for (i64 index = job.spread.first() + lane_index(); index < job.spread.last(); index += kWarp) {
      typename Step::Values values;
      const bool passed = computed(faults, index, step, lifted, values, index);
      job.starts[index] = passed ? values.length : 0;
      if (!passed) continue;
      if constexpr (kKeeps != Keeps::Nothing) job.froms[index] = values.from;
      if constexpr (kKeeps == Keeps::Padding) job.copied[index] = values.copied;
      step.store(index, values);
      sum = saturating_add(sum, values.length);
    }
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) job.sums[warp_index()] = sum;
}

// Returns the sum of all lengths up to the end of the warp's run.
JF_DEVICE i64 accumulate_run(const ScanJob& job) {
  struct Sums {
    i64 by_warp[kWarps];
  };
  JF_SHARED(earlier, Sums);
  const i64 first_warp = warp_index() - warp_in_block();
  i64 sum = 0;
  for (i64 warp = threadIdx.x; warp < first_warp; warp += kThreads) {
    sum = saturating_add(sum, job.sums[warp]);
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) earlier.by_warp[warp_in_block()] = sum;
  __syncthreads();
  sum = lane_index() < kWarps ? earlier.by_warp[lane_index()] : 0;
  if (lane_index() < warp_in_block())
    sum = saturating_add(sum, job.sums[first_warp + lane_index()]);
  sum = warp_sum(sum);

  const i64 last = job.spread.last();
  for (i64 round = job.spread.first(); round < last; round += kWarp) {
    const i64 index = round + lane_index(), length = index < last ? job.starts[index] : 0;
    const i64 end = saturating_add(sum, warp_prefix(length));
    if (index < last) job.starts[index] = end - length;  // unused if the sum has saturated
    sum = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return sum;
}

template <Keeps kKeeps, class Step>
JF_KERNEL scan_kernel(Faults faults, const __grid_constant__ Step step, ScanJob job) {
  if (faults.earlier()) return;
  if (job.measures) faults = validated(faults, step);
  if (job.measures) measure_run<kKeeps>(faults, step, job);
  if (!job.accumulates) return;
  __syncthreads();  // a lone block reads the sums that it has just written
  const i64 total = accumulate_run(job);
  if (thread_index() != grid_threads() - 1) return;
  job.starts[job.spread.items] = faults.status->total = total;
  Lane lane;
  if (!step.check_total(lane, total)) faults.report(job.spread.items, lane.failure);
}

// The job of the first launch.
inline ScanJob plan_scan(Device& device, i64 count, i64* starts, i64* froms, i64* copied) {
  const i64 granule = count <= kThreads * ScanJob::kRounds ? kWarp : kWarp * ScanJob::kRounds;
  const i64 warps = granule == kWarp ? kWarps : ScanJob::kMostWarps;
  const Spread spread = device.spread(count, granule, warps);
  const int blocks = spread.blocks();
  return {spread, starts, device.scratch<i64>(blocks * kWarps), froms, copied, true, blocks == 1};
}

template <Keeps kKeeps, class Step>
void run_scan(Device& device, Checks checks, const Step& step, i64 count, i64* starts,
              i64* froms = nullptr, i64* copied = nullptr) {
  ScanJob job = plan_scan(device, count, starts, froms, copied);
  const int blocks = job.spread.blocks();
  device.launch(checks, scan_kernel<kKeeps, Step>, blocks, step, job);
  if (job.accumulates) return;
  job.measures = false;
  job.accumulates = true;
  device.launch(checks, scan_kernel<kKeeps, Step>, blocks, step, job);
}

template <class Step>
void scan(Device& device, const Step& step, i64 count, const Tensor& starts) {
  run_scan<Keeps::Nothing>(device, Checks::Yes, step, count, starts.as<i64>());
}

inline i64 wait_for_total(Device& device, const Tensor&) { return device.wait(); }

// Makes a step of a function that gives lengths, for the scans that patterns need themselves.
template <class Measure>
struct PlainLengths {
  Measure measure;

  struct Lifted {};
  struct Values {
    i64 length;
  };

  JF_DEVICE bool compute(Lane&, const Lifted&, i64 index, Values& values) const {
    values.length = measure(index);
    return true;
  }
  JF_DEVICE bool check_total(Lane&, i64) const { return true; }
  JF_DEVICE void store(i64, const Values&) const {}
};

template <class Measure>
i64* prefix_sums(Device& device, const Measure& measure, i64 count) {
  i64* const starts = device.scratch<i64>(count + 1);
  run_scan<Keeps::Nothing>(device, Checks::No, PlainLengths<Measure>{measure}, count, starts);
  return starts;
}

}  // namespace jf
