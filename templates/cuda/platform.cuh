// The little that differs between nvcc and the emulator. Every kernel is written on top of this.
#pragma once

#ifdef JF_EMULATED
#include "emulator/cuda.h"
#else
#include <cuda_runtime.h>

#include <assert.h>
#include <stddef.h>

#define JF_LAUNCH(kernel, grid, threads, shared_bytes, stream, ...) \
  kernel<<<grid, threads, shared_bytes, stream>>>(__VA_ARGS__)
#define JF_SHARED(name, ...) __shared__ __VA_ARGS__ name
#define JF_DEVICE_VARIABLE(name, ...) __device__ __VA_ARGS__ name

namespace jf::platform {

// The emulator is told which memory stands for the device's. A real device knows.
enum class Memory { Input, Mutable, Fresh };
inline void adopt(void*, size_t, Memory) {}
inline void release_all() {}

inline bool raises_at_once() { return false; }

// As a failed assert(), which NDEBUG would remove: the driver prints the text to standard error,
// and every later wait for the device fails.
__device__ __forceinline__ void stop(const char* text) {
  __assert_fail(text, "jagforge", 0, "a check");
}

// A read of a value that other threads may be changing with atomics.
template <class T>
__device__ __forceinline__ T load_relaxed(const T* at) {
  return *const_cast<const volatile T*>(at);
}

// As load_relaxed, but it may miss what other blocks of this launch have done: the multiprocessor's
// own cache can answer it.
__device__ __forceinline__ unsigned long long load_cached(const unsigned long long* at) {
  unsigned long long value;
  asm volatile("ld.relaxed.cta.global.u64 %0, [%1];"
               : "=l"(value)
               : "l"(__cvta_generic_to_global(at)));
  return value;
}

// Between two reads of a value that a thread waits for.
__device__ __forceinline__ void pause() { __nanosleep(100); }

template <class T>
__device__ __forceinline__ void store_relaxed(T* at, T value) {
  *const_cast<volatile T*>(at) = value;
}

// 16 bytes that no thread of this launch writes, or zeros if they are not `wanted`. It has no
// branch, so the loads around it can be in flight too.
__device__ __forceinline__ uint4 load_vector(const void* at, bool wanted) {
  uint4 bits{};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
      : "l"(__cvta_generic_to_global(at)), "r"(int(wanted)));
  return bits;
}

// One store of 16 bytes to global memory. nvcc may split an assignment into four.
__device__ __forceinline__ void store_vector(void* at, uint4 bits) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(at)),
               "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

// The host's read of a value in mapped memory that kernels may be changing.
template <class T>
T load_from_device(const T* at) {
  return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

}  // namespace jf::platform
#endif

#define JF_DEVICE __device__ __forceinline__
// Given no number of blocks, ptxas spills to reach an occupancy of its own choosing.
#define JF_KERNEL __global__ void __launch_bounds__(jf::kThreads, 3)

namespace jf {

constexpr int kWarp = 32, kThreads = 256, kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffff;

// CUDA 12.1 raised the limit on a kernel's parameters from 4 KiB to almost 32 KiB. That takes both
// its compiler and its driver, R530.
constexpr int kLargeParametersSince = 12010, kSmallParameterBytes = 4000;
constexpr int kParameterBytes =
    CUDART_VERSION >= kLargeParametersSince ? 32000 : kSmallParameterBytes;

using Atomic = unsigned long long;
constexpr Atomic kBlank = ~Atomic{0};

}  // namespace jf
