// Compiles a loop once for each instruction set, and picks one at run time.
#pragma once

#include "include/base.h"

#ifdef __x86_64__
#define JF_AVX2 gnu::target("avx2,bmi,bmi2,popcnt,f16c")
#define JF_AVX512 gnu::target("avx2,bmi,bmi2,popcnt,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

namespace jf {

enum class Isa { Portable, Avx2, Avx512 };

// The best that the processor has, or what JAGFORGE_CPU_ISA lowers it to.
extern const Isa kIsa;

struct Portable {
  static constexpr int kBytes = 16;
};
struct Avx2 {
  static constexpr int kBytes = 32;
};
struct Avx512 {
  static constexpr int kBytes = 64;
};

// `flatten` inlines everything that `use` calls, so all of it is compiled for the target.
template <class Use>
[[gnu::flatten]] auto on_portable(Use& use) {
  return use(Portable{});
}

#ifdef __x86_64__
template <class Use>
[[JF_AVX2, gnu::flatten]] auto on_avx2(Use& use) {
  return use(Avx2{});
}

template <class Use>
[[JF_AVX512, gnu::flatten]] auto on_avx512(Use& use) {
  return use(Avx512{});
}
#endif

// A build for one processor names its set: see cpu/simd/targets.h.
template <class Use>
auto with_isa(Use use) {
#if defined(JF_ONLY_AVX512)
  return on_avx512(use);
#elif defined(JF_ONLY_AVX2)
  return on_avx2(use);
#else
#if defined(__x86_64__) && !defined(JF_ONLY_PORTABLE)
  if (kIsa == Isa::Avx512) return on_avx512(use);
  if (kIsa == Isa::Avx2) return on_avx2(use);
#endif
  return on_portable(use);
#endif
}

// Any address will do: a prefetch never faults.
JF_INLINE void prefetch_to_write(const void* base, i64 offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 1);
  asm volatile("");  // or g++ takes a caller that only prefetches for one with no effect
}

// One load and one store of kBytes, at any alignment.
template <int kBytes>
JF_INLINE void copy_block(char* to, const char* from) {
  typedef char Block __attribute__((vector_size(kBytes), aligned(1), may_alias));
  *reinterpret_cast<Block*>(to) = *reinterpret_cast<const Block*>(from);
  asm("");  // keeps a loop of these from becoming a call to memcpy, which measures slower
}

}  // namespace jf
