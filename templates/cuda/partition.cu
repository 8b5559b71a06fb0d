#include "cuda/partition.cuh"
#include "cuda/scan.cuh"

namespace jf {
namespace {

constexpr i64 kShortestRun = 4 * kWarp;

struct Entry {
  const i64* table;
  JF_DEVICE i64 operator()(i64 index) const { return table[index]; }
};

}  // namespace

PartitionJob plan_partition(Device& device, const Partition& p, std::initializer_list<Move> moves) {
  // Every warp has a cursor for each bucket: the table must not outweigh the rest of the work.
  const i64 most_cells = max<i64>(2 * (p.elements + p.counts.numel()), 1 << 16);
  const Spread spread =
      device.spread(p.elements, kShortestRun, most_cells / max<i64>(p.buckets, 1));
  PartitionJob job{p.groups,       p.segments,     p.buckets,
                   spread.warps(), spread,         {p.first_segments(), p.first_elements()},
                   p.counts,       p.destinations, p.chosen};
  job.table = device.scratch<i64>(saturating_mul(job.buckets, job.warps));
  for (const auto& [target, source] : moves) {
    if (!target.present || target.numel() == 0) continue;
    const int word = word_bytes(uintptr_t(source.data), source.row_bytes());
    job.copies[job.copy_count++] = {target.data, source.data, Divider(source.row_bytes() / word),
                                    word};
  }
  return job;
}

void counts_to_cursors(Device& device, PartitionJob& job) {
  job.table = prefix_sums(device, Entry{job.table}, job.buckets * job.warps);
}

}  // namespace jf
