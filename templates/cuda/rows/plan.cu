#include "cuda/rows/plan.cuh"

namespace jf::teams {
namespace {

constexpr i64 kWidestRow = 1 << 30;
constexpr i64 kMostPieces = 1 << 14;     // several for each warp of a large device
constexpr i64 kScratchBytes = 32 << 20;  // the aim for partial results, and again for tables

int bits_to_count(i64 count) { return bit_width(max<i64>(count, 1) - 1); }

template <class Measure>
i64 greatest_of(std::initializer_list<TensorList> lists, Measure measure) {
  i64 most = 0;
  for (const TensorList& list : lists) {
    for (i64 index = 0; index < list.size; ++index) {
      if (list[index].present) most = max<i64>(most, measure(list[index]));
    }
  }
  return most;
}

void plan_pieces(Device& device, const Work& work, Job& job) {
  const i64 piece_bytes =
      saturating_mul(job.chunks, i64(work.reductions) * job.cell_bytes << job.lane_bits);
  const i64 most_pieces = min(kMostPieces, kScratchBytes / max<i64>(piece_bytes, 1) + 2);
  const int group_bits = job.team_bits - job.lane_bits;
  job.piece_bits = max(work.nested ? group_bits + 2 : max(group_bits + 5, 6),
                       bits_to_count(work.inner / most_pieces));
  const i64 whole_pieces = (work.inner - 1) >> job.piece_bits;
  if (whole_pieces < 2 || !work.cuts) return;
  // Each iteration that is cut fills two pieces or more, and may begin one further.
  job.capacity = int(whole_pieces * 3 / 2 + 2);
  job.pieces = device.scratch<Piece>(job.capacity);
  job.partials = static_cast<char*>(device.memory(job.capacity, piece_bytes));
  job.finished = device.scratch<Atomic>(job.capacity);
  job.listed = device.blank(2);
  job.taken = job.listed + 1;
}

}  // namespace

Plan plan(Device& device, const Work& work, Fit fit, int size, int real_bytes, int resident) {
  if (work.width > kWidestRow) device.call.refuse("on CUDA, a row has at most 2^30 columns");
  Job job{work.iterations, fit};
  job.lane_bits = min(bits_to_count(ceil_div(work.width, size)), kWarpBits);
  job.chunks = int(max<i64>(ceil_div(work.width, size << job.lane_bits), 1));
  job.team_bits = min(job.lane_bits + bits_to_count(work.inner / work.iterations / 2), kWarpBits);
  job.last_phase = work.reductions;
  job.cell_bytes = size * max(real_bytes, work.element_bytes);
  job.inner_stores = work.inner_stores;
  plan_pieces(device, work, job);

  // Most calls cut nothing, and then every block of the second launch only reads `listed`.
  const i64 tasks = i64(job.capacity) * (job.last_phase + 1);
  Plan plan{job, device.blocks_for(saturating_mul(work.iterations, 1 << job.team_bits), kBlock),
            device.one_wave(ceil_div(tasks, kBlock / kWarp), resident)};
  const i64 block_bytes = saturating_mul(job.chunks, i64(work.tables) * job.cell_bytes * kBlock);
  if (block_bytes && job.chunks > 1) {
    const i64 most_blocks = 4 * kScratchBytes / block_bytes + 1;
    plan.blocks = int(min<i64>(plan.blocks, most_blocks));
    plan.blocks_of_phases = int(min<i64>(plan.blocks_of_phases, most_blocks));
    const int blocks = max(plan.blocks, plan.blocks_of_phases);
    plan.job.tables = static_cast<char*>(device.memory(blocks, block_bytes));
  }
  return plan;
}

Fit fit_of(std::initializer_list<TensorList> own, std::initializer_list<TensorList> wide,
           std::initializer_list<i64> widths) {
  const auto has = [&](DType dtype) {
    return greatest_of(own, [&](const Tensor& tensor) { return tensor.dtype == dtype; });
  };
  const Fit fit = has(DType::Float16)    ? Fit::Float16
                  : has(DType::Bfloat16) ? Fit::Bfloat16
                                         : Fit::Float32;
  const auto misalignment = [](const Tensor& tensor) { return uintptr_t(tensor.data) % 16; };
  bool packed = !greatest_of(own, misalignment) && !greatest_of(wide, misalignment) &&
                has(DType::Float16) + has(DType::Bfloat16) + has(DType::Float32) <= 1;
  for (const i64 width : widths) packed &= width % (fit == Fit::Float32 ? 4 : 8) == 0;
  return packed ? fit : Fit::Floats;
}

i64 most_rows(std::initializer_list<TensorList> lists) {
  return greatest_of(lists, [](const Tensor& tensor) { return tensor.rows; });
}

i64 widest_row(std::initializer_list<TensorList> lists) {
  return greatest_of(lists, [](const Tensor& t) { return t.dim > 1 ? t.width : t.numel(); });
}

i64 greatest(std::initializer_list<i64> sizes) {
  return largest(Ints{sizes.begin(), i64(sizes.size()), true});
}

}  // namespace jf::teams
