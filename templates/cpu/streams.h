// Stores that go straight to memory, for results that the cache could not hold anyway.
//
// An ordinary store first reads the line that it writes to. These do not, so a copy takes little
// more than half the time. They pay only if each line is written whole, and soon.
#pragma once

#include "include/base.h"

namespace jf {

// Results of so many bytes or more are streamed. Where that is slower, no result is so large.
extern const i64 kStreamedBytes;

// 16 bytes, to an address that is a multiple of 16.
JF_INLINE void stream(float* to, const float* from) {
#if defined(__x86_64__) && !defined(JF_SANITIZED)
  typedef float Block __attribute__((vector_size(16), may_alias));
  Block block;
  memcpy(&block, from, sizeof(block));
#ifdef __clang__
  __builtin_nontemporal_store(block, reinterpret_cast<Block*>(to));
#else
  __builtin_ia32_movntps(to, block);
#endif
#else
  memcpy(to, from, 16);
#endif
}

// Other threads see what this one has streamed only after this.
JF_INLINE void finish_streams() {
#ifdef __x86_64__
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace jf
