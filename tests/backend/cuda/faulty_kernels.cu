// Small kernels for test_emulator.py. Each is right if `faulty` is false, and has one fault if not.
#include <string.h>

#include "cuda/platform.cuh"

namespace {

constexpr int kCount = 256;
alignas(16) int data[kCount + 8], input[kCount], host_only[kCount];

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
  if (threadIdx.x == 0) faulty ? *out += 1 : atomicAdd(out, 1);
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

int* mapped() {
  void* memory;
  cudaHostAlloc(&memory, sizeof(int), cudaHostAllocMapped);
  return static_cast<int*>(memory);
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
  jf::platform::release_all();
  memcpy(memory, data, kCount * sizeof(int));
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}
