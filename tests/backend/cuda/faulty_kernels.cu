// Small kernels for test_emulator.py. Each is right if `faulty` is false, and has one fault if not.
#include <string.h>

#include <initializer_list>

#include "cuda/products/instructions.cuh"

namespace {

namespace ptx = jf::ptx;

constexpr int kCount = 256;
alignas(32) int data[kCount + 8], input[kCount], host_only[kCount];

template <int kBytes>
struct Bytes {
  char items[kBytes];
};

__global__ void reverse(int* out, bool faulty) {
  JF_SHARED(staged, Bytes<kCount>);
  staged.items[threadIdx.x] = threadIdx.x;
  if (!faulty) __syncthreads();
  out[threadIdx.x] = staged.items[kCount - 1 - threadIdx.x];
}

__global__ void swap_in_warp(int* out, bool faulty) {
  out[threadIdx.x] = 1;
  if (faulty) {
    __shfl_sync(jf::kAllLanes, 0, 0);
  } else {
    __syncwarp();
  }
  out[threadIdx.x ^ 1] += 1;
}

__global__ void count(int* out, bool faulty) {
  if (threadIdx.x == 0) faulty ? * out += 1 : atomicAdd(out, 1);
}

__global__ void overwrite_what_all_read(int* out, bool faulty) {
  const int seen = *out;
  if (!faulty) __syncthreads();
  __syncwarp();
  if (threadIdx.x == 0) *out = seen + 1;
}

__global__ void write_up_to(int* out, unsigned last) {
  if (threadIdx.x <= last) out[threadIdx.x] = 0;
}

__global__ void write_shared(int index) {
  JF_SHARED(staged, Bytes<16>);
  staged.items[index] = 0;
}

__global__ void skip_barrier(bool faulty) {
  if (!faulty || threadIdx.x != 3) __syncthreads();
}

__global__ void split_barrier(bool faulty) {
  if (faulty && threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void skip_vote(bool faulty) {
  if (!faulty || threadIdx.x != 3) __ballot_sync(jf::kAllLanes, true);
}

__global__ void store_vector(int* out) { *reinterpret_cast<uint4*>(out) = uint4{}; }

template <int kBytes>
__global__ void use_shared(int) {
  JF_SHARED(staged, Bytes<kBytes>);
  staged.items[0] = 0;
}

template <int kBytes>
__global__ void take(Bytes<kBytes>) {}

__global__ void note_order(int* out) { out[1 + atomicAdd(out, 1)] = blockIdx.x * 64 + threadIdx.x; }

__global__ void read_fresh_shared(int* out) {
  JF_SHARED(staged, int);
  *out = staged;
}

char* row(unsigned number) { return ptx::shared_memory() + 16 * number; }

void load_row(const void* at) {
  unsigned loaded[4];
  ptx::load_matrices<false>(loaded, at);
}

enum Slip { kNone, kNoCommit, kNoWait, kShortWait, kEarlyBarrier, kNoBarrier, kNoLastWait };

// Two stages, of a row for each of 64 threads. A warp reads the other's rows.
__global__ void pipeline(const int* from, Slip slip) {
  const auto fill = [from](int stage) {
    ptx::copy_async(row(stage % 2 * 64 + threadIdx.x), from + 4 * threadIdx.x, true);
  };
  fill(0);
  if (slip != kNoCommit) ptx::commit_copies();
  for (int stage = 0; stage < 3; ++stage) {
    fill(stage + 1);
    ptx::commit_copies();
    if (slip == kEarlyBarrier) __syncthreads();
    if (slip == kShortWait) ptx::wait_for_copies<2>();
    if (slip != kNoWait && slip != kShortWait) ptx::wait_for_copies<1>();
    if (slip != kEarlyBarrier) __syncthreads();
    load_row(row(stage % 2 * 64 + (threadIdx.x ^ 32)));
    if (slip != kNoBarrier) __syncthreads();
  }
  if (slip != kNoLastWait) ptx::wait_for_copies<0>();
}

__global__ void read_after_wait(bool faulty) {
  ptx::copy_async(row(threadIdx.x), nullptr, false);
  ptx::commit_copies();
  __syncthreads();
  ptx::wait_for_copies<0>();
  if (!faulty) __syncthreads();
  load_row(row(threadIdx.x));
}

__global__ void refill_what_a_warp_read(bool faulty) {
  load_row(row(threadIdx.x));
  if (!faulty) __syncwarp();
  ptx::copy_async(row(threadIdx.x), nullptr, false);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

__global__ void load_own_row(bool faulty) {
  row(threadIdx.x)[15] = 0;
  if (!faulty) __syncwarp();
  load_row(row(threadIdx.x));
}

__global__ void touch_beside_copy(int byte) {
  ptx::copy_async(row(0), nullptr, false);
  ptx::commit_copies();
  row(0)[byte] = 0;
  ptx::wait_for_copies<0>();
}

__global__ void copy_one(int to_byte, const int* from, bool reads) {
  ptx::copy_async(row(0) + to_byte, from, reads);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

__global__ void change_source(int* out, bool faulty) {
  if (threadIdx.x == 0) ptx::copy_async(row(0), out, true);
  ptx::commit_copies();
  if (!faulty) ptx::wait_for_copies<0>();
  __syncthreads();
  if (threadIdx.x == 1) *out = 0;
  ptx::wait_for_copies<0>();
}

// Lane 9 names `global`, or the row at `byte`.
__global__ void load_at(int byte, const int* global) {
  load_row(threadIdx.x != 9 ? row(0) : global ? static_cast<const void*>(global) : row(0) + byte);
}

__global__ void multiply_apart(unsigned first_lanes, bool others_too) {
  float sums[4] = {};
  if (threadIdx.x < first_lanes) {
    ptx::multiply<jf::Half>(sums, {}, 0, 0);
  } else if (others_too) {
    ptx::multiply<jf::Half>(sums, {}, 0, 0);
  }
}

template <int kKernel>
__global__ void write_dynamic(int byte) {
  row(0)[byte] = 0;
}

__global__ void read_fresh_dynamic(int* out) {
  out[blockIdx.x] = *reinterpret_cast<int*>(row(0));
  *reinterpret_cast<int*>(row(0)) = 0;
}

// Lane n goes to byte n * stride, in each of two warps.
template <class T>
__global__ void store_strided(int stride) {
  *reinterpret_cast<T*>(row(threadIdx.x / 32 * 512) + threadIdx.x % 32 * stride) = T{};
}

__global__ void read_strided(int* out, int stride) {
  out[threadIdx.x] = *reinterpret_cast<int*>(row(0) + threadIdx.x % 32 * stride);
}

// One warp stages 32 rows that are `stride` bytes apart. Half of them are zeros.
__global__ void use_tile(const int* from, int stride) {
  char* const own = row(0) + threadIdx.x * stride;
  ptx::copy_async(own, from + 4 * threadIdx.x, threadIdx.x < 16);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncwarp();
  unsigned a[4], b[2];
  ptx::load_matrices<false>(a, own);
  ptx::load_matrices<true>(b, own);
  float sums[4] = {};
  for (int turn = 0; turn < 3; ++turn) ptx::multiply<jf::BFloat16>(sums, a, b[0], b[1]);
}

int* mapped() {
  void* memory;
  cudaHostAlloc(&memory, sizeof(int), cudaHostAllocMapped);
  return static_cast<int*>(memory);
}

void allow(void (*kernel)(int), int bytes) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

void run_tiles(const char* name, bool faulty) {
  const auto is = [name](const char* text) { return !strcmp(name, text); };
  int *const out = data, *const in = input;
  const auto pipe = [&](Slip slip) {
    JF_LAUNCH(pipeline, 1, 64, 2048, 0, in, faulty ? slip : kNone);
  };
  const auto copy = [](int to_byte, const int* from, bool reads) {
    JF_LAUNCH(copy_one, 1, 1, 32, 0, to_byte, from, reads);
  };
  constexpr int kPlain = 48 << 10, kMost = 227 << 10;
  if (is("missing commit")) pipe(kNoCommit);
  if (is("missing wait")) pipe(kNoWait);
  if (is("short wait")) pipe(kShortWait);
  if (is("barrier before the wait")) pipe(kEarlyBarrier);
  if (is("stage in use")) pipe(kNoBarrier);
  if (is("missing last wait")) pipe(kNoLastWait);
  if (is("no barrier after the wait")) JF_LAUNCH(read_after_wait, 1, 32, 512, 0, faulty);
  if (is("rows in use")) JF_LAUNCH(refill_what_a_warp_read, 1, 32, 512, 0, faulty);
  if (is("own row")) JF_LAUNCH(load_own_row, 1, 32, 512, 0, faulty);
  if (is("write in flight")) JF_LAUNCH(touch_beside_copy, 1, 1, 32, 0, 16 - faulty);
  if (is("changed source")) JF_LAUNCH(change_source, 1, 2, 16, 0, out, faulty);
  if (is("source alignment")) copy(0, in + (faulty ? 2 : 4), true);
  if (is("source bound")) copy(0, out + kCount, faulty);
  if (is("destination alignment")) copy(faulty ? 8 : 16, in, true);
  if (is("destination bound")) copy(faulty ? 32 : 16, in, false);
  if (is("row alignment")) JF_LAUNCH(load_at, 1, 32, 32, 0, faulty ? 8 : 16, nullptr);
  if (is("row bound")) JF_LAUNCH(load_at, 1, 32, 32 - faulty, 0, 16, nullptr);
  if (is("global row")) JF_LAUNCH(load_at, 1, 32, 32, 0, 0, faulty ? in : nullptr);
  if (is("skipped product")) JF_LAUNCH(multiply_apart, 1, 64, 0, 0, 32u - faulty, false);
  if (is("split product")) JF_LAUNCH(multiply_apart, 1, 64, 0, 0, 32u - faulty, true);
  if (is("dynamic bound")) JF_LAUNCH(write_dynamic<0>, 1, 1, 100, 0, 99 + faulty);
  if (is("dynamic start")) JF_LAUNCH(write_dynamic<0>, 1, 1, 100, 0, -faulty);
  if (is("dynamic size")) JF_LAUNCH(write_dynamic<0>, 1, 1, kPlain + faulty, 0, 0);
  if (is("both sizes")) JF_LAUNCH(use_shared<16>, 1, 1, kPlain - 16 + faulty, 0, 0);
  if (is("allowed size")) {
    allow(write_dynamic<1>, 100000);
    JF_LAUNCH(write_dynamic<1>, 1, 1, 100000 + faulty, 0, 99999);
  }
  if (is("largest size")) {
    allow(write_dynamic<2>, kMost + faulty);
    JF_LAUNCH(write_dynamic<2>, 1, 1, kMost, 0, kMost - 1);
  }
  if (is("dynamic poison")) JF_LAUNCH(read_fresh_dynamic, 2, 1, 16, 0, out);
  // Here the fault is a conflict between banks.
  if (is("tile")) JF_LAUNCH(use_tile, 1, 32, 8192, 0, in, faulty ? 128 : 144);
  if (is("column")) JF_LAUNCH(read_strided, 1, 64, 8192, 0, out, faulty ? 128 : 132);
  if (is("broadcast")) JF_LAUNCH(read_strided, 1, 64, 8192, 0, out, faulty ? 8 : 0);
  if (is("2 bytes")) JF_LAUNCH(store_strided<short>, 1, 64, 16384, 0, faulty ? 8 : 2);
  if (is("8 bytes")) JF_LAUNCH(store_strided<long>, 1, 64, 16384, 0, faulty ? 16 : 8);
  if (is("16 bytes")) JF_LAUNCH(store_strided<uint4>, 1, 64, 16384, 0, faulty ? 32 : 16);
}

// Its architecture, its most shared memory in KiB, and how many blocks it holds at four sizes.
void describe_device(int* out) {
  const auto kernel = write_dynamic<3>;
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, kernel);
  int bytes;
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  allow(kernel, bytes);
  *out++ = attributes.ptxVersion, *out++ = bytes >> 10;
  for (const int size : {0, 40, 99, 114})
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(out++, kernel, 128, size << 10);
}

void run(const char* name, bool faulty) {
  const auto is = [name](const char* text) { return !strcmp(name, text); };
  int* const out = data;
  if (is("barrier")) JF_LAUNCH(reverse, 1, kCount, 0, 0, out, faulty);
  if (is("warp barrier")) JF_LAUNCH(swap_in_warp, 1, kCount, 0, 0, out, faulty);
  if (is("readers")) JF_LAUNCH(overwrite_what_all_read, 1, 64, 0, 0, out, faulty);
  if (is("atomic")) JF_LAUNCH(count, 2, 32, 0, 0, out, faulty);
  if (is("mapped atomic")) JF_LAUNCH(count, 1, 1, 0, 0, faulty ? mapped() : out, false);
  if (is("bound")) JF_LAUNCH(write_up_to, 1, 2 * kCount, 0, 0, out, kCount - 1u + faulty);
  if (is("shared bound")) JF_LAUNCH(write_shared, 1, 1, 0, 0, 15 + faulty);
  if (is("host memory")) JF_LAUNCH(write_up_to, 1, 1, 0, 0, faulty ? host_only : out, 0u);
  if (is("input")) JF_LAUNCH(write_up_to, 1, 1, 0, 0, faulty ? input : out, 0u);
  if (is("device memory")) *static_cast<volatile int*>(faulty ? out : host_only) = 1;
  if (is("skipped barrier")) JF_LAUNCH(skip_barrier, 1, 64, 0, 0, faulty);
  if (is("split barrier")) JF_LAUNCH(split_barrier, 1, 64, 0, 0, faulty);
  if (is("skipped vote")) JF_LAUNCH(skip_vote, 1, 64, 0, 0, faulty);
  if (is("alignment")) JF_LAUNCH(store_vector, 1, 1, 0, 0, out + (faulty ? 2 : 4));
  if (is("empty grid")) JF_LAUNCH(skip_barrier, !faulty, 32, 0, 0, false);
  if (is("threads")) JF_LAUNCH(skip_barrier, 1, 1024 + faulty, 0, 0, false);
  if (is("blocks")) JF_LAUNCH(skip_barrier, dim3(1, 65535 + faulty), 1, 0, 0, false);
  if (is("shared size")) JF_LAUNCH(faulty ? use_shared<49153> : use_shared<49152>, 1, 1, 0, 0, 0);
  if (is("parameters") && faulty) JF_LAUNCH(take<32768>, 1, 1, 0, 0, Bytes<32768>{});
  if (is("parameters") && !faulty) JF_LAUNCH(take<32760>, 1, 1, 0, 0, Bytes<32760>{});
  if (is("poison")) JF_LAUNCH(read_fresh_shared, 1, 1, 0, 0, out);
  if (is("order")) cudaMemsetAsync(out, 0, 4, 0), JF_LAUNCH(note_order, 2, 64, 0, 0, out);
}

}  // namespace

// Returns the emulator's report, or nothing. `memory` gets what the device's memory then holds.
extern "C" __attribute__((visibility("default"))) const char* attempt(const char* name, bool faulty,
                                                                      int* memory) {
  jf::platform::adopt(data, kCount * sizeof(int), jf::platform::Memory::Fresh);
  jf::platform::adopt(input, sizeof(input), jf::platform::Memory::Input);
  run(name, faulty);
  run_tiles(name, faulty);
  jf::platform::release_all();
  memcpy(memory, data, kCount * sizeof(int));
  if (!strcmp(name, "device")) describe_device(memory);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}
