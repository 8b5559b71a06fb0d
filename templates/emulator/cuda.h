// CUDA's language and the few runtime calls that the kernels use, for the host compiler.
#pragma once

#include "emulator/emulator.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define threadIdx (::emulator::thread_index())
#define blockIdx (::emulator::block_index())
#define blockDim (::emulator::block_size())
#define gridDim (::emulator::grid_size())

#define JF_LAUNCH(kernel, grid, threads, shared_bytes, stream, ...) \
  ::emulator::launch_kernel(kernel, grid, threads, shared_bytes, __VA_ARGS__)

#define JF_SHARED(name, ...) \
  static char name##_site;   \
  __VA_ARGS__& name =        \
      *static_cast<__VA_ARGS__*>(::emulator::shared(&name##_site, sizeof(__VA_ARGS__)))

#define JF_DEVICE_VARIABLE(name, ...) \
  __VA_ARGS__ name;                   \
  const bool name##_declared = ::emulator::declare_variable(&name, sizeof(name))

struct dim3 : emulator::Index {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : Index{x, y, z} {}
};

// Its copies are checked for 16-byte alignment, which the compiler's own hooks do not tell.
struct alignas(16) uint4 {
  unsigned x, y, z, w;

  uint4() = default;
  uint4(const uint4& other) { emulator::copy_vector(this, &other); }
  uint4& operator=(const uint4& other) { return emulator::copy_vector(this, &other), *this; }
};

namespace emulator {

template <class... Params, class... Args>
void launch_kernel(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                   const Args&... args) {
  const auto thread = [kernel, args...] { kernel(args...); };
  const auto run = [](const void* closure) { (*static_cast<decltype(&thread)>(closure))(); };
  launch(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, run, &thread,
         sizeof(thread));
}

}  // namespace emulator

// Barriers and warp calls. Each knows its line, so that threads at different ones are told apart.

#define JF_SITE (::emulator::Site{__FILE__, __LINE__})
#define __syncthreads() ::emulator::sync_block(JF_SITE)
#define __syncwarp(...) ::emulator::sync_warp(::emulator::lanes(__VA_ARGS__), JF_SITE)
#define __shfl_sync(...) ::emulator::shuffle(JF_SITE, __VA_ARGS__)
#define __shfl_up_sync(...) ::emulator::shuffle_up(JF_SITE, __VA_ARGS__)
#define __shfl_xor_sync(mask, value, bits) __shfl_sync(mask, value, threadIdx.x ^ (bits))
#define __ballot_sync(mask, holds) ::emulator::lanes_that_bring(mask, JF_SITE, bool(holds), 1)
#define __any_sync(mask, holds) (__ballot_sync(mask, holds) != 0)
#define __match_any_sync(...) ::emulator::match_any(JF_SITE, __VA_ARGS__)

namespace emulator {

template <class T>
T shuffle(Site site, unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = value_of_lane(mask, site, bits, lane & 31);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T shuffle_up(Site site, unsigned mask, T value, unsigned distance) {
  const unsigned lane = thread_index().x % 32;
  return shuffle(site, mask, value, lane < distance ? lane : lane - distance);
}

inline unsigned match_any(Site site, unsigned mask, uint64_t value) {
  return lanes_that_bring(mask, site, value, value);
}

}  // namespace emulator

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline uint4 __ldg(const uint4* at) { return *at; }
inline void __threadfence() { ::emulator::fence(); }
inline void __threadfence_system() {}

// Atomics

template <class T>
T atomicAdd(T* at, T value) {
  return T(emulator::atomic(emulator::Operation::Add, at, sizeof(T), value));
}

inline unsigned long long atomicMin(unsigned long long* at, unsigned long long value) {
  return emulator::atomic(emulator::Operation::Min, at, sizeof(*at), value);
}

template <class T>
T atomicOr(T* at, T value) {
  return T(emulator::atomic(emulator::Operation::Or, at, sizeof(T), value));
}

template <class T>
T atomicExch(T* at, T value) {
  return T(emulator::atomic(emulator::Operation::Exchange, at, sizeof(T), value));
}

template <class T>
T atomicCAS(T* at, T expected, T value) {
  return T(emulator::atomic(emulator::Operation::CompareAndSwap, at, sizeof(T), value, expected));
}

namespace jf::platform {

using emulator::adopt;
using emulator::Memory;
using emulator::release_all;
using emulator::stop;

inline bool raises_at_once() { return !emulator::jagforge_emulator_controls()->defer_errors; }

template <class T>
T load_relaxed(const T* at) {
  return T(emulator::atomic(emulator::Operation::Load, at, sizeof(T), 0));
}

inline unsigned long long load_cached(const unsigned long long* at) { return load_relaxed(at); }
inline void pause() { emulator::let_others_run(); }

template <class T>
void store_relaxed(T* at, T value) {
  emulator::atomic(emulator::Operation::Store, at, sizeof(T), value);
}

inline uint4 load_vector(const void* at, bool wanted) {
  return wanted ? *static_cast<const uint4*>(at) : uint4{};
}

inline void store_vector(void* at, const uint4& bits) { *static_cast<uint4*>(at) = bits; }

inline unsigned long long load_from_device(const unsigned long long* at) {
  return emulator::seen_by_host(at);
}

}  // namespace jf::platform

// The runtime. There is one device and one stream, and work is done when its call returns.

#define CUDART_VERSION 13000

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorEmulator };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaFuncAttributes {
  int ptxVersion, binaryVersion, maxDynamicSharedSizeBytes;
};

namespace emulator {
inline cudaError_t outcome() { return call_fails() ? cudaErrorEmulator : cudaSuccess; }
}  // namespace emulator

inline cudaError_t cudaGetLastError() {
  return emulator::take_fault() ? cudaErrorEmulator : cudaSuccess;
}
inline const char* cudaGetErrorString(cudaError_t) { return emulator::fault_text(); }
inline cudaError_t cudaSetDevice(int) {
  return ++emulator::jagforge_emulator_controls()->device_switches, emulator::outcome();
}
inline cudaError_t cudaDriverGetVersion(int* version) {
  return *version = emulator::limits().driver_version, emulator::outcome();
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return emulator::wait(), emulator::outcome(); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }

inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  const bool active = emulator::jagforge_emulator_controls()->capturing;
  *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return emulator::outcome();
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulator::Limits limits = emulator::limits();
  const int values[] = {limits.processors, limits.threads_per_processor, int(limits.grid_x),
                        int(limits.shared_bytes)};
  return *value = values[attribute], emulator::outcome();
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes), emulator::outcome();
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* kernel) {
  const int version = emulator::limits().architecture;
  const int allowed = emulator::allowed_shared(reinterpret_cast<const void*>(kernel));
  return *attributes = {version, version, allowed}, emulator::outcome();
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel* kernel, int,
                                                          size_t shared_bytes) {
  *blocks = emulator::resident_blocks(reinterpret_cast<const void*>(kernel), shared_bytes);
  return emulator::outcome();
}

inline cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  return *data = emulator::allocate_mapped(bytes), emulator::outcome();
}

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t) {
  return emulator::fill(data, byte, bytes), emulator::outcome();
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  return emulator::copy_to_host(to, from, bytes), emulator::outcome();
}

namespace cub {

struct DeviceRadixSort {
  static cudaError_t SortPairs(void* scratch, size_t& bytes, const uint64_t* keys,
                               uint64_t* sorted_keys, const uint64_t* values,
                               uint64_t* sorted_values, int64_t count, int first_bit, int last_bit,
                               cudaStream_t) {
    if (!scratch) return bytes = 16 * count + 1, cudaSuccess;
    emulator::sort_pairs(scratch, bytes, keys, sorted_keys, values, sorted_values, count, first_bit,
                         last_bit);
    return emulator::outcome();
  }
};

}  // namespace cub
