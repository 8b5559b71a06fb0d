// Kernels for test_instructions.py: each tries one wrapper. nvcc and the emulator both build them.
#include <string.h>

#include "cuda/products/instructions.cuh"

namespace {

using namespace jf;

// Each lane has ten words: four of `a`, two of `b`, and four sums.
template <class T>
__global__ void multiply(const unsigned* in, unsigned* out) {
  const unsigned* const own = in + 10 * threadIdx.x;
  const unsigned a[4] = {own[0], own[1], own[2], own[3]};
  float sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = __uint_as_float(own[6 + i]);
  ptx::multiply<T>(sums, a, own[4], own[5]);
  for (int i = 0; i < 4; ++i) out[4 * threadIdx.x + i] = __float_as_uint(sums[i]);
}

// Each thread has five words: a row of 16 bytes to stage, and the number of the row that it names.
template <bool kTransposed, int kCount>
__global__ void load_matrices(const unsigned* in, unsigned* out) {
  unsigned* const staged = reinterpret_cast<unsigned*>(ptx::shared_memory());
  for (int i = 0; i < 4; ++i) staged[4 * threadIdx.x + i] = in[5 * threadIdx.x + i];
  __syncthreads();
  unsigned loaded[kCount];
  ptx::load_matrices<kTransposed>(loaded, staged + 4 * in[5 * threadIdx.x + 4]);
  for (int i = 0; i < kCount; ++i) out[kCount * threadIdx.x + i] = loaded[i];
}

// Copies two rows for each thread to the end of shared memory, in two groups. Every third thread's
// second row is zeros. Each half comes back in reverse.
__global__ void copy_async(const unsigned* in, unsigned* out, int shared_bytes) {
  const int threads = blockDim.x, own = threadIdx.x, other = threads - 1 - own;
  uint4* const staged = reinterpret_cast<uint4*>(ptx::shared_memory() + shared_bytes) - 2 * threads;
  for (int half = 0; half < 2; ++half) {
    const int row = half * threads + own;
    staged[row].x = 1;
    __syncthreads();
    ptx::copy_async(staged + row, in + 4 * row, half == 0 || own % 3);
    ptx::commit_copies();
  }
  ptx::wait_for_copies<1>();
  __syncthreads();
  platform::store_vector(out + 4 * own, staged[other]);
  ptx::wait_for_copies<0>();
  __syncthreads();
  platform::store_vector(out + 4 * (threads + own), staged[threads + other]);
}

template <class T>
__global__ void pack(const unsigned* in, unsigned* out) {
  const unsigned* const own = in + 2 * threadIdx.x;
  out[threadIdx.x] = ptx::packed<T>(__uint_as_float(own[0]), __uint_as_float(own[1]));
}

template <class T>
__global__ void add_zero_times(const unsigned* in, unsigned* out) {
  out[threadIdx.x] = ptx::add_zero_times<T>(in[2 * threadIdx.x], in[2 * threadIdx.x + 1]);
}

__global__ void raise_two(const unsigned* in, unsigned* out) {
  out[threadIdx.x] = __float_as_uint(ptx::quick_exp2(__uint_as_float(in[threadIdx.x])));
}

__global__ void invert(const unsigned* in, unsigned* out) {
  out[threadIdx.x] = __float_as_uint(ptx::quick_reciprocal(__uint_as_float(in[threadIdx.x])));
}

__global__ void take_greater(const unsigned* in, unsigned* out) {
  const float* const own = reinterpret_cast<const float*>(in) + 2 * threadIdx.x;
  out[threadIdx.x] = __float_as_uint(ptx::greater(own[0], own[1]));
}

__global__ void fuse(const unsigned* in, unsigned* out) {
  const float* const own = reinterpret_cast<const float*>(in) + 3 * threadIdx.x;
  out[threadIdx.x] = __float_as_uint(__fmaf_rn(own[0], own[1], own[2]));
}

__global__ void unite(const unsigned* in, unsigned* out) {
  if (threadIdx.x == 0) *out = 0;
  __syncthreads();
  atomicOr(out, in[threadIdx.x]);
}

constexpr struct {
  const char* name;
  void (*kernel)(const unsigned*, unsigned*);
} kKernels[] = {
    {"multiply float16", multiply<Half>},
    {"multiply bfloat16", multiply<BFloat16>},
    {"load 1", load_matrices<false, 1>},
    {"load 2", load_matrices<false, 2>},
    {"load 4", load_matrices<false, 4>},
    {"load 1 transposed", load_matrices<true, 1>},
    {"load 2 transposed", load_matrices<true, 2>},
    {"load 4 transposed", load_matrices<true, 4>},
    {"pack float16", pack<Half>},
    {"pack bfloat16", pack<BFloat16>},
    {"zero times float16", add_zero_times<Half>},
    {"zero times bfloat16", add_zero_times<BFloat16>},
    {"exp2", raise_two},
    {"reciprocal", invert},
    {"greater", take_greater},
    {"fma", fuse},
    {"or", unite},
};

// With all the shared memory that a block may have.
const char* launch_copy(int threads, const unsigned* in, unsigned* out) {
  int device = 0, bytes = 0, blocks = 0;
  cudaFuncAttributes attributes{};
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  cudaFuncSetAttribute(copy_async, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  cudaFuncGetAttributes(&attributes, copy_async);
  if (attributes.ptxVersion < 80) return "the kernel is for a device before sm_80";
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, copy_async, threads, bytes);
  if (blocks != 1) return "a processor should hold just one such block";
  JF_LAUNCH(copy_async, 1, threads, bytes, 0, in, out, bytes);
  return "";
}

}  // namespace

// Runs one block on the device's memory, and waits. Returns what went wrong, or nothing.
extern "C" __attribute__((visibility("default"))) const char* run(const char* name, int threads,
                                                                  unsigned* in, size_t in_words,
                                                                  unsigned* out, size_t out_words) {
  platform::adopt(in, 4 * in_words, platform::Memory::Input);
  platform::adopt(out, 4 * out_words, platform::Memory::Fresh);
  const char* const problem = strcmp(name, "copy") ? "" : launch_copy(threads, in, out);
  for (const auto& entry : kKernels) {
    if (!strcmp(name, entry.name)) JF_LAUNCH(entry.kernel, 1, threads, 16 * threads, 0, in, out);
  }
  cudaDeviceSynchronize();
  platform::release_all();
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? problem : cudaGetErrorString(status);
}
