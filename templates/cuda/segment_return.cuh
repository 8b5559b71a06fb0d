// segment_return: rows go back to runs that follow each other in the target. All others are zeros.
//
// The runs are turned round as they are measured, into padded segments that tile the target: one
// for the rows before the first run, and one from the start of each run to that of the next.
#pragma once

#include "cuda/segment_copy.cuh"

namespace jf {

struct OrderJob {
  ScanJob scan;
  i64* ends;  // by warp: where the last of its runs ends
  i64 rows;
  int disorder;
};

// The largest value of this lane and those below it.
JF_DEVICE i64 warp_prefix_max(i64 value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    value = max<i64>(value, __shfl_up_sync(kAllLanes, value, distance));
  }
  return value;
}

JF_DEVICE i64 warp_max(i64 value) {
  return __shfl_sync(kAllLanes, warp_prefix_max(value), kWarp - 1);
}

template <bool kPads>
JF_DEVICE void note_ends(const OrderJob& job) {
  const ScanJob& scan = job.scan;
  i64 end = 0;
  for (i64 index = scan.spread.first() + lane_index(); index < scan.spread.last(); index += kWarp) {
    const i64 length = scan.starts[index];
    const i64 copied = scan.copied[index] = kPads && length ? scan.copied[index] : length;
    if (copied) end = max(end, scan.froms[index] + copied);
  }
  end = warp_max(end);
  if (lane_index() == 0) job.ends[warp_index()] = end;
}

// An empty run is moved to the end of the one before it.
JF_DEVICE void order_run(const Faults& faults, const OrderJob& job) {
  const ScanJob& scan = job.scan;
  i64 end = 0;
  for (i64 warp = lane_index(); warp < warp_index(); warp += kWarp) end = max(end, job.ends[warp]);
  end = warp_max(end);
  for (i64 round = scan.spread.first(), last = scan.spread.last(); round < last; round += kWarp) {
    const i64 index = round + lane_index(), copied = index < last ? scan.copied[index] : 0;
    const i64 from = copied ? scan.froms[index] : 0;
    const i64 through = max(end, warp_prefix_max(from + copied));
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
  if (scan.measures) {
    faults = validated(faults, step);
    measure_run<kPads ? Keeps::Padding : Keeps::Froms>(faults, step, scan);
    note_ends<kPads>(job);
  }
  if (!scan.accumulates) return;
  __syncthreads();  // a lone block reads the sums that it has just written
  const i64 total = accumulate_run(scan);
  order_run(faults, job);
  if (thread_index() != grid_threads() - 1) return;
  scan.starts[-1] = scan.froms[-1] = scan.copied[-1] = 0;
  scan.froms[scan.spread.items] = job.rows;
  Lane lane;
  if (!step.check_total(lane, total)) faults.report(scan.spread.items, lane.failure);
}

template <bool kPads = false, class Step>
Segments measure_in_order(Device& device, const Step& step, i64 count, i64 /* reach */, i64 rows,
                          int disorder) {
  const auto table = [&] { return device.scratch<i64>(saturating_add(count, 2)); };
  i64 *const packed = table(), *const loose = table(), *const copied = table();
  const ScanJob scan = plan_scan(device, count, packed + 1, loose + 1, copied + 1);
  const int blocks = scan.spread.blocks();
  OrderJob job{scan, device.scratch<i64>(blocks * kWarps), rows, disorder};
  device.launch(Checks::Yes, order_kernel<kPads, Step>, blocks, step, job);
  if (!scan.accumulates) {
    job.scan.measures = false;
    job.scan.accumulates = true;
    device.launch(Checks::Yes, order_kernel<kPads, Step>, blocks, step, job);
  }
  return {count + 1, packed, loose, copied};
}

// `forward` took the runs out of its source, which now gets them back from its target. If that
// `repeats`, it has one row for each run.
void return_segments(Device& device, const Segments& runs, const Move& forward, bool repeats);

}  // namespace jf
