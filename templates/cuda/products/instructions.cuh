// The instructions of sm_80 and later that tiles are made of. All other code is the same source on
// the emulator, which has these in emulator/instructions.h.
#pragma once

#include "cuda/platform.cuh"
#include "include/floats.h"

#ifdef JF_EMULATED
#include "emulator/instructions.h"
#else

namespace jf::ptx {

// A library may also be built for an older device, on which the host launches no such kernel. What
// follows this is then dropped, before ptxas could refuse it.
JF_DEVICE void require_sm80() {
#if __CUDA_ARCH__ < 800
  __trap();
  __builtin_unreachable();
#endif
}

JF_DEVICE unsigned shared_address(const void* at) { return unsigned(__cvta_generic_to_shared(at)); }

// The block's dynamic shared memory, for a whole warp. From sm_90 on, its address comes from a
// special register that is slow to read. After a shuffle, ptxas keeps it and does not read it anew.
JF_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) uint4 dynamic_shared[];
#if __CUDA_ARCH__ >= 900
  const unsigned address = __shfl_sync(kAllLanes, shared_address(dynamic_shared), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
#else
  return reinterpret_cast<char*>(dynamic_shared);
#endif
}

// A warp's mma.sync m16n8k16: sums += a * b, for float16 or bfloat16.
template <class T>
JF_DEVICE void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  require_sm80();
#define JF_MMA(type)                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
               "{%0, %1, %2, %3};"                                          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    JF_MMA("f16");
  } else {
    JF_MMA("bf16");
  }
#undef JF_MMA
}

// A warp's ldmatrix, of 8 by 8 elements each. Lane 8 * m + r names row r of matrix m.
template <bool kTransposed, int kCount>
JF_DEVICE void load_matrices(unsigned (&to)[kCount], const void* row) {
  require_sm80();
#define JF_LDMATRIX(how)                                                                   \
  if constexpr (kCount == 1) {                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x1" how ".shared.b16 {%0}, [%1];"             \
                 : "=r"(to[0])                                                             \
                 : "r"(shared_address(row))                                                \
                 : "memory");                                                              \
  } else if constexpr (kCount == 2) {                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(to[0]), "=r"(to[1])                                                \
                 : "r"(shared_address(row))                                                \
                 : "memory");                                                              \
  } else {                                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
                 : "r"(shared_address(row))                                                \
                 : "memory");                                                              \
  }
  if constexpr (kTransposed) {
    JF_LDMATRIX(".trans")
  } else {
    JF_LDMATRIX("")
  }
#undef JF_LDMATRIX
}

// Begins to copy 16 bytes from global to shared memory, or zeros unless it `reads`.
JF_DEVICE void copy_async(void* to, const void* from, bool reads) {
  require_sm80();
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
               : "memory");
}

// Makes a group of the copies that this thread has begun since the last one.
JF_DEVICE void commit_copies() {
  require_sm80();
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's latest groups. Other threads see the bytes after a barrier.
template <int kPending>
JF_DEVICE void wait_for_copies() {
  require_sm80();
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Two floats, rounded to T. The first takes the low bits.
template <class T>
JF_DEVICE unsigned packed(float low, float high) {
  require_sm80();
  unsigned bits;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Of two T in each word. A sum of 0.0 stays that if the factor is finite, and else becomes NaN.
template <class T>
JF_DEVICE unsigned add_zero_times(unsigned sums, unsigned factors) {
  require_sm80();
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sums) : "r"(factors), "r"(0));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sums) : "r"(factors), "r"(0));
  }
  return sums;
}

// One instruction. It keeps a NaN.
JF_DEVICE float greater(float a, float b) {
  require_sm80();
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One instruction each, good to about 22 bits. A subnormal counts as zero.
JF_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JF_DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jf::ptx
#endif
