#include "cuda/partition.cuh"
#include "cuda/scan.cuh"

namespace jf {
namespace {

constexpr i64 kShortestRun = 8 * kWarp;
constexpr i64 kMostCursors = 2048;  // of one warp; with more, there would be too few warps

struct Entry {
  const i64* table;
  JF_DEVICE i64 operator()(i64 index) const { return table[index]; }
};

// The sort runs even after a failure, so every entry is written.
JF_KERNEL number_kernel(Faults faults, Picks picks, i64 count) {
  const bool failed = faults.earlier();
  for (i64 at = thread_index(); at < count; at += grid_threads()) {
    picks.numbers[at] = at;
    if (failed) picks.units[at] = 0;
  }
}

JF_KERNEL invert_kernel(Faults faults, const u64* order, u64* places, i64 count) {
  if (faults.earlier()) return;
  for (i64 at = thread_index(); at < count; at += grid_threads()) places[order[at]] = at;
}

}  // namespace

PartitionJob plan_partition(Device& device, const Partition& p, std::initializer_list<Move> moves) {
  // Every warp has a cursor for each bucket: the table must not outweigh the rest of the work.
  const i64 most_cells = max<i64>(2 * (p.elements + p.counts.numel()), 1 << 16);
  const bool sorts = p.buckets > kMostCursors;
  const i64 most_warps = sorts ? INT64_MAX : most_cells / max<i64>(p.buckets, 1);
  const Spread spread = device.spread(p.elements, kShortestRun, most_warps);
  const GroupStarts starts{p.first_segments(), p.first_elements()};
  PartitionJob job{p.groups, p.segments, p.buckets, spread.warps(), p.counts.numel(),
                   spread,   starts,     p.counts,  p.destinations, p.chosen};
  if (sorts) {
    job.noted = device.scratch<u64>(p.elements);
  } else {
    job.table = device.scratch<i64>(job.buckets * job.warps);
  }
  for (const auto& [target, source] : moves) {
    if (!target.present || target.numel() == 0) continue;
    const int word = word_bytes(uintptr_t(source.data), source.row_bytes());
    job.copies[job.copy_count++] = {target.data, source.data, Divider(source.row_bytes() / word),
                                    word};
  }
  return job;
}

void prepare_places(Device& device, PartitionJob& job) {
  if (!job.noted) {
    job.table = prefix_sums(device, Entry{job.table}, job.buckets * job.warps);
    return;
  }
  const i64 count = job.spread.items;
  const Picks picks{job.noted, device.scratch<u64>(count)};
  device.launch(Checks::No, number_kernel, device.blocks_for(count), picks, count);
  const Picks sorted = sort_picks(device, picks, count, bit_width(job.buckets - 1));
  device.launch(Checks::No, invert_kernel, device.blocks_for(count), sorted.numbers, job.noted,
                count);
}

}  // namespace jf
