// segment_return: rows go back to runs that follow each other in the target. All others are zeros.
//
// The runs are turned round as they are measured, into padded segments that tile the target: one
// for the rows before the first run, and one from the start of each run to that of the next.
#pragma once

#include "cuda/segment_copy.cuh"

namespace jf {

struct OrderJob {
  ScanJob scan;
  i64 rows;
  int disorder;
};

// Returns where the last of the thread's runs ends.
template <bool kPads>
JF_DEVICE i64 note_ends(const ScanJob& scan, i64 warp) {
  const i64 last = scan.spread.last(warp);
  i64 end = 0;
  for (i64 index = scan.spread.first(warp) + lane_index(); index < last; index += kWarp) {
    const i64 length = scan.starts[index];
    const i64 copied = scan.copied[index] = kPads && length ? scan.copied[index] : length;
    if (copied) end = max(end, scan.froms[index] + copied);
  }
  return end;
}

// An empty run is moved to the end of the one before it.
JF_DEVICE void order_run(const Faults& faults, const OrderJob& job, const Relay& relay, i64 own_end) {
  const ScanJob& scan = job.scan;
  const i64 last = scan.spread.last(relay.warp());
  i64 end = relay.before<1>(own_end, Greater{});
  for (i64 round = scan.spread.first(relay.warp()); round < last; round += kWarp) {
    const i64 index = round + lane_index(), copied = index < last ? scan.copied[index] : 0;
    const i64 from = copied ? scan.froms[index] : 0;
    const i64 through = max(end, warp_prefix(from + copied, Greater{}));
    const i64 lower = __shfl_up_sync(kAllLanes, through, 1), before = lane_index() ? lower : end;
    if (index < last && !copied) scan.froms[index] = before;
    if (copied && from < before) {
      faults.report(scan.spread.items + 1 + index, Failure{job.disorder, {index}});
    }
    end = __shfl_sync(kAllLanes, through, kWarp - 1);
  }
}

template <bool kPads, class Step>
JF_KERNEL order_kernel(Faults faults, const __grid_constant__ Step step, OrderJob job) {
  const ScanJob& scan = job.scan;
  if (faults.earlier()) return;
  faults = validated(faults, step);
  const Relay relay(scan.relay);
  const i64 sum = measure_run<kPads ? Keeps::Padding : Keeps::Froms>(faults, step, scan, relay.warp());
  const i64 end = note_ends<kPads>(scan, relay.warp());
  const i64 total = accumulate_run(scan, relay, sum);
  order_run(faults, job, relay, end);
  if (!relay.is_last_thread()) return;
  scan.starts[-1] = scan.froms[-1] = scan.copied[-1] = 0;
  scan.froms[scan.spread.items] = job.rows;
  Context context;
  if (!step.check_total(context, total)) faults.report(scan.spread.items, context.failure);
}

template <bool kPads = false, class Step>
Segments measure_in_order(Device& device, const Step& step, i64 count, i64 /* reach */, i64 rows,
                          int disorder) {
  const auto table = [&] { return device.scratch<i64>(saturating_add(count, 2)); };
  i64 *const packed = table(), *const loose = table(), *const copied = table();
  const OrderJob job{plan_scan(device, count, packed + 1, loose + 1, copied + 1, 2), rows, disorder};
  device.launch(Checks::Yes, order_kernel<kPads, Step>, job.scan.spread.blocks(), step, job);
  return {count + 1, packed, loose, copied};
}

// `forward` took the runs out of its source, which now gets them back from its target. If that
// `repeats`, it has one row for each run.
void return_segments(Device& device, const Segments& runs, const Move& forward, bool repeats);

}  // namespace jf
