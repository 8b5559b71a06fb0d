// The kernels of a step with products. The Step is generated, and has
//   Slot slots[];
//   Bag bag(i64 number) const;
//   template <class Format> void run(const Tile<Format>&) const;
#pragma once

#include "cuda/products/tile.cuh"
#include "cuda/rows/reciprocals.cuh"

namespace jf::tiles {

// The sum over the threads before this one, and in `all` that over the block.
JF_DEVICE i64 sum_before(i64 own, i64& all) {
  using Sums = i64[kWarps];
  JF_SHARED(of_warps, Sums);
  const i64 in_warp = warp_prefix(own, Added{});
  __syncthreads();
  if (lane_index() == kWarp - 1) of_warps[warp_in_block()] = in_warp;
  __syncthreads();
  i64 before = in_warp - own;
  all = 0;
  JF_ROLLED for (int warp = 0; warp < kWarps; ++warp) {
    all = saturating_add(all, of_warps[warp]);
    if (warp < warp_in_block()) before = saturating_add(before, of_warps[warp]);
  }
  return before;
}

// One block lists all tiles. It goes through the bags three times: for the terms of all tiles,
// which decide how many a piece may have; to count each thread's pieces; and to note where each
// bag's are.
template <class Step>
JF_KERNEL list_kernel(Faults faults, const __grid_constant__ Step step,
                      const __grid_constant__ Job job) {
  if (faults.earlier()) return;
  const i64 each = ceil_div(job.bags, kThreads);
  const i64 first = min(threadIdx.x * each, job.bags), last = min(first + each, job.bags);
  i64 most_terms = INT64_MAX, start = 0, first_record = 0;
  JF_ROLLED for (int round = job.capacity ? 0 : 1; round < 3; ++round) {
    JF_ROLLED for (i64 number = first; number < last; ++number) {
      const Bag bag = step.bag(number);
      const i64 tiles = saturating_mul(ceil_div(bag.queries.length(), kQueries), job.heads);
      i64 pieces = round == 0 ? bag.terms : 1;
      if (round > 0 && bag.terms > most_terms) {
        pieces = ceil_div(bag.terms, most_terms);
        if (pieces > job.iterations) pieces -= pieces % job.iterations;
      }
      if (round == 2) job.starts[number] = start;
      if (round == 2 && job.capacity) job.first_records[number] = first_record;
      start = saturating_add(start, saturating_mul(tiles, pieces));
      if (round > 0 && pieces > 1) first_record += tiles * pieces;
    }
    if (round == 2) return;
    i64 all, records = 0;
    start = sum_before(start, all);
    if (round == 0) {
      // A tile that is cut has fewer than twice its share of pieces.
      if (all < INT64_MAX) most_terms = max(kLeastTerms, ceil_div(all, job.capacity / 2));
      start = 0;
      continue;
    }
    if (job.capacity) first_record = sum_before(first_record, records);
    if (threadIdx.x == 0) job.starts[job.bags] = all, *job.progress = {0, records};
  }
}

template <class Format, class Step>
JF_DEVICE Tile<Format> tile_at(const Step& step, const Job& job, i64 item, Piece& piece) {
  const i64 number = warp_search(job.starts, job.bags - 1, item);
  const Range queries = step.bag(number).queries;
  const u64 tiles = ceil_div(queries.length(), kQueries), own = item - job.starts[number];
  const u64 all = job.starts[number + 1] - job.starts[number];
  const u64 pieces = job.capacity ? all / (tiles * job.heads) : 1, whole = own / pieces;
  const u64 tile = whole / job.heads;
  const i64 skipped = (job.backwards ? tiles - 1 - tile : tile) * kQueries;
  const int count = int(min<i64>(queries.length() - skipped, kQueries));
  if (threadIdx.x == 0) {
    const i64 record = pieces > 1 ? job.first_records[number] + own : 0;
    piece = {int(own - whole * pieces), int(pieces), int(record)};
  }
  __syncthreads();
  // From a shuffle, the compiler knows that the lanes agree on it, and so on most branches.
  const int warp = __shfl_sync(kAllLanes, warp_in_block(), 0);
  return {job,
          step.slots,
          number,
          i64(whole - tile * job.heads),
          queries.start + skipped,
          count,
          max(min(count - warp * kRows, kRows), 0),
          piece,
          ptx::shared_memory()};
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasTensorCores = false;
#else
constexpr bool kHasTensorCores = true;
#endif

constexpr int kOwnBytes = 128;  // of shared memory that the kernel declares, at most

// kBlocks is how many must fit a multiprocessor's registers.
template <class Step, class Format, int kBlocks>
__global__ void __launch_bounds__(kTileThreads, kBlocks)
    tiles_kernel(Faults faults, const __grid_constant__ Step step,
                 const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores || !Format::kTensorCores) {
    if (faults.earlier()) return;
    JF_SHARED(next, i64);
    JF_SHARED(piece, Piece);
    JF_ROLLED for (i64 item = blockIdx.x; item < job.starts[job.bags]; item = next) {
      step.run(tile_at<Format>(step, job, item, piece));
      Format::wait_for_copies();
      __syncthreads();
      if (threadIdx.x == 0) next = gridDim.x + atomicAdd(&job.progress->taken, Atomic{1});
      __syncthreads();
    }
  }
}

// Runs the first format that suits. Tensor cores need their operands in shared memory.
template <int kBlocks, class Format, class... Others, class Step>
void launch(Device& device, Step step, const Work& work, std::initializer_list<Need> needs,
            Fit fit) {
  if (work.bags <= 0 || work.heads <= 0 || work.queries <= 0) return;
  if constexpr (sizeof...(Others) > 0) {
    if (!Format::suits(fit)) return launch<kBlocks, Others...>(device, step, work, needs, fit);
  }
  using Total = typename Format::Total;
  const Bytes bytes{sizeof(typename Format::Element), sizeof(typename Format::Real), sizeof(Total)};
  const auto kernel = tiles_kernel < Step, Format, Format::kTensorCores ? kBlocks : 1 > ;
  Job job = lay_out(device, work, needs, bytes, step.slots);
  const int most_bytes = device.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kOwnBytes;
  const bool is_shared = job.near_bytes <= most_bytes;
  if constexpr (Format::kTensorCores && sizeof...(Others) > 0) {
    cudaFuncAttributes compiled;
    device.check(cudaFuncGetAttributes(&compiled, kernel));
    if (!is_shared || compiled.ptxVersion < 80)
      return launch<kBlocks, Others...>(device, step, work, needs, fit);
  }
  const int shared_bytes = is_shared ? int(job.near_bytes) : 0;
  int each;
  // Always the most, as another thread may be about to launch the same kernel.
  device.check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));
  device.check(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, kTileThreads, shared_bytes));
  const int resident = min(max(each, 1) * device.attribute(cudaDevAttrMultiProcessorCount),
                           device.attribute(cudaDevAttrMaxGridDimX));
  const int blocks = provide(device, work, is_shared, resident, job);
  device.launch(Checks::No, list_kernel<Step>, 1, step, job);
  device.launch(Checks::No, kernel, Grid(blocks, kTileThreads, shared_bytes), step, job);
  join_pieces(device, job, sizeof(Total));
}

}  // namespace jf::tiles
