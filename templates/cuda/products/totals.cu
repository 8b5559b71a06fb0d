#include "cuda/products/totals.cuh"

#include "cuda/products/elements.cuh"

namespace jf::tiles {
namespace {

// The block of each piece takes its share of the tile's elements.
template <class Total>
JF_KERNEL join_kernel(Faults faults, const __grid_constant__ Job job) {
  if (faults.earlier()) return;
  for (i64 record = blockIdx.x; record < job.progress->records; record += gridDim.x) {
    for (i64 offset = 0; offset < job.record_bytes;) {
      const char* const own = job.records + record * job.record_bytes + offset;
      const Heading heading = *reinterpret_cast<const Heading*>(own);
      const char* const first = own - heading.piece * job.record_bytes + kHeadingBytes;
      for (i64 at = heading.piece * kThreads + threadIdx.x; at < i64(heading.rows) * heading.width;
           at += heading.pieces * kThreads) {
        Total sum = 0;
#pragma unroll 4
        for (int piece = 0; piece < heading.pieces; ++piece)
          sum += reinterpret_cast<const Total*>(first + piece * job.record_bytes)[at];
        const u64 position =
            heading.origin + at / heading.width * heading.down + at % heading.width;
        write_float(heading.data, heading.dtype, position, sum);
      }
      offset += heading.bytes;
    }
  }
}

}  // namespace

void join_pieces(Device& device, const Job& job, int total_bytes) {
  if (!job.capacity) return;
  device.launch(Checks::No, total_bytes == 4 ? join_kernel<float> : join_kernel<double>,
                device.blocks_for(job.capacity * kThreads), job);
}

}  // namespace jf::tiles
