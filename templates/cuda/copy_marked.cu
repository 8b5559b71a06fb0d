// The source is what is shared out, so no thread searches: its own word tells where its row goes.
#include "cuda/copy_marked.cuh"

namespace jf {
namespace {

struct MarkedJob {
  char* target;
  const char* source;
  i64 items;  // of the source, as far as there are marks
  Divider items_per_row;
  int item_bytes;
};

struct MarkedJobs {
  MarkedJob items[kMaxMoves];
};

JF_KERNEL copy_marked_kernel(Faults faults, const __grid_constant__ SmallSettlement settlement,
                             const u64* marks, const i64* starts,
                             const __grid_constant__ MarkedJobs jobs) {
  if (faults.earlier()) {
    if (blockIdx.y == 0) settlement.run(faults);
    return;
  }
  const MarkedJob& job = jobs.items[blockIdx.y];
  with_word(job.item_bytes, [&](auto word) {
    using Item = decltype(word);
    for (i64 item = thread_index(); item < job.items; item += grid_threads()) {
      const i64 row = job.items_per_row.div(item);
      const u64 bits = marks[row / 64];
      if (!(bits >> row % 64 & 1)) continue;
      const i64 dropped = row - starts[row / 64] - ones(bits, row % 64);
      reinterpret_cast<Item*>(job.target)[item - dropped * i64(job.items_per_row.divisor)] =
          reinterpret_cast<const Item*>(job.source)[item];
    }
  });
}

}  // namespace

void copy_marked(Device& device, const Tensor& marks, const Tensor& starts,
                 std::initializer_list<Move> moves) {
  MarkedJobs jobs{};
  dim3 grid(1, 0);
  for (const auto& [target, source] : moves) {
    if (!target.present || target.numel() == 0) continue;
    const int bytes = word_bytes(uintptr_t(source.data), source.row_bytes());
    const i64 each = source.row_bytes() / bytes, items = min(source.rows, marks.rows * 64) * each;
    jobs.items[grid.y++] = {target.data, source.data, items, Divider(each), bytes};
    grid.x = max<unsigned>(grid.x, device.blocks_for(items));
  }
  if (!grid.y) return;
  device.launch_settling(copy_marked_kernel, grid, marks.as<u64>(), starts.as<i64>(), jobs);
}

}  // namespace jf
