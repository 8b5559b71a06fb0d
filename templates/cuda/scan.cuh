// scan: the prefix sums of lengths, from 0 to their total.
//
// Each warp computes its run of lengths, learns the sum of all before it, and turns its lengths into
// starts.
#pragma once

#include "cuda/relay.cuh"

namespace jf {

struct ScanJob {
  Spread spread;
  i64* starts;
  i64* froms;   // for segments
  i64* copied;  // for padded segments
  Atomic* relay;
};

// What a scan keeps besides the starts.
enum class Keeps { Nothing, Froms, Padding };

// Returns the sum of the thread's lengths.
template <Keeps kKeeps, class Step>
JF_DEVICE i64 measure_run(const Faults& faults, const Step& step, const ScanJob& job, i64 warp) {
  if (job.spread.items == 0) return 0;
  const auto hoisted = lift_for_block(step);
  const i64 last = job.spread.last(warp);
  i64 sum = 0;
  for (i64 index = job.spread.first(warp) + lane_index(); index < last; index += kWarp) {
    typename Step::Values values;
    const bool passed = computed(faults, index, step, hoisted, values, index);
    job.starts[index] = passed ? values.length : 0;
    if (!passed) continue;
    if constexpr (kKeeps != Keeps::Nothing) job.froms[index] = values.from;
    if constexpr (kKeeps == Keeps::Padding) job.copied[index] = values.copied;
    step.store(index, values);
    sum = saturating_add(sum, values.length);
  }
  return sum;
}

// Returns the sum of all lengths up to the end of the warp's run.
JF_DEVICE i64 accumulate_run(const ScanJob& job, const Relay& relay, i64 own_sum) {
  i64 sum = relay.before<0>(own_sum, Added{});
  const i64 last = job.spread.last(relay.warp());
  for (i64 round = job.spread.first(relay.warp()); round < last; round += kWarp) {
    const i64 index = round + lane_index(), length = index < last ? job.starts[index] : 0;
    const i64 end = saturating_add(sum, warp_prefix(length, Added{}));
    if (index < last) job.starts[index] = end - length;  // unused if the sum has saturated
    sum = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return sum;
}

template <Keeps kKeeps, class Step>
JF_KERNEL scan_kernel(Faults faults, const __grid_constant__ Step step, ScanJob job) {
  if (faults.earlier()) return;
  faults = validated(faults, step);
  const Relay relay(job.relay);
  const i64 total = accumulate_run(job, relay, measure_run<kKeeps>(faults, step, job, relay.warp()));
  if (!relay.is_last_thread()) return;
  job.starts[job.spread.items] = faults.status->total = total;
  Context context;
  if (!step.check_total(context, total)) faults.report(job.spread.items, context.failure);
}

inline ScanJob plan_scan(Device& device, i64 count, i64* starts, i64* froms, i64* copied,
                         int relayed = 1) {
  const Spread spread = count <= 8 * kThreads
                            ? device.spread(count, kWarp, kWarps)
                            : device.spread(count, 2 * kWarp, Relay::kMostBlocks * kWarps);
  return {spread, starts, froms, copied, Relay::words_for(device, spread.blocks(), relayed)};
}

template <Keeps kKeeps, class Step>
void run_scan(Device& device, Checks checks, const Step& step, i64 count, i64* starts,
              i64* froms = nullptr, i64* copied = nullptr) {
  const ScanJob job = plan_scan(device, count, starts, froms, copied);
  device.launch(checks, scan_kernel<kKeeps, Step>, job.spread.blocks(), step, job);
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

  struct Hoisted {};
  struct Values {
    i64 length;
  };

  JF_DEVICE bool compute(Context&, const Hoisted&, i64 index, Values& values) const {
    values.length = measure(index);
    return true;
  }
  JF_DEVICE bool check_total(Context&, i64) const { return true; }
  JF_DEVICE void store(i64, const Values&) const {}
};

template <class Measure>
i64* prefix_sums(Device& device, const Measure& measure, i64 count) {
  i64* const starts = device.scratch<i64>(count + 1);
  run_scan<Keeps::Nothing>(device, Checks::No, PlainLengths<Measure>{measure}, count, starts);
  return starts;
}

}  // namespace jf
