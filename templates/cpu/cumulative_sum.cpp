// Rows are cut into blocks of a fixed size. An element is the sum of the blocks before its own plus
// its sum within that block, so floats get the same bits for any number of threads.
#include "cpu/cumulative_sum.h"

namespace jf {
namespace {

constexpr i64 kBlock = 8192;

// Four elements are added to each other first, so only one addition in four waits for the last.
template <bool kStores, int kDirection, class T, class Sum>
Sum run_block(T* __restrict to, const T* __restrict from, i64 count, Sum base) {
  Sum running = 0;
  i64 k = 0;
  if constexpr (std::is_integral_v<Sum>) running = base, base = 0;
  for (; k + 4 <= count; k += 4) {
    Sum group[4] = {Sum(from[k * kDirection])};
    for (int j = 1; j < 4; ++j) group[j] = group[j - 1] + Sum(from[(k + j) * kDirection]);
    for (int j = 0; kStores && j < 4; ++j)
      to[(k + j) * kDirection] = T(base + (running + group[j]));
    running += group[3];
  }
  for (; k < count; ++k) {
    running += Sum(from[k * kDirection]);
    if (kStores) to[k * kDirection] = T(base + running);
  }
  return base + running;
}

template <class T, class Sum>
void sum_rows(Device& device, const CumulativeSum& job) {
  const i64 blocks = max<i64>(ceil_div(job.steps, kBlock), 1), units = job.rows * blocks;
  const auto run = [&](auto stores, i64 row, i64 block, Sum base) {
    const i64 first = block * kBlock, count = min(kBlock, job.steps - first);
    if (count == 0) return base;
    const auto pass =
        job.direction > 0 ? run_block<stores, 1, T, Sum> : run_block<stores, -1, T, Sum>;
    return pass(job.to<T>(row, first), job.from<T>(row, first), count, base);
  };
  const i64 tasks = min(device.tasks_for(job.rows * job.target_width * 6), units);
  const bool whole_rows =
      tasks == 1 || blocks == 1 || job.rows >= 8 * tasks || job.rows % tasks == 0;
  Sum* sums = nullptr;
  if (!whole_rows) {  // no task starts after the last one's first block
    Failure unused;
    const i64 needed = Task{tasks - 1, tasks, unused}.first(units);
    sums = device.call.host_array<Sum>(needed);
    device.run(tasks, [&](const Task& task) {
      for (i64 unit = task.first(needed), last = task.last(needed); unit < last; ++unit) {
        sums[unit] = run(std::false_type{}, unit / blocks, unit % blocks, 0);
      }
    });
  }
  device.run(tasks, [&](const Task& task) {
    const i64 first = whole_rows ? task.first(job.rows) * blocks : task.first(units);
    const i64 last = whole_rows ? task.last(job.rows) * blocks : task.last(units);
    i64 row = first / blocks, block = first % blocks;
    Sum base = 0;
    for (i64 unit = first - block; unit < first; ++unit) base += sums[unit];
    for (i64 unit = first; unit < last; ++unit) {
      if (block == 0) job.store_empty_sum<T>(row);
      base = run(std::true_type{}, row, block, base);
      if (++block == blocks) block = 0, base = 0, ++row;
    }
  });
}

}  // namespace

void cumulative_sum(Device& device, const CumulativeSum& job) {
  if (job.rows == 0) return;
  job.with_types(
      [&](auto element, auto sum) { sum_rows<decltype(element), decltype(sum)>(device, job); });
}

}  // namespace jf
