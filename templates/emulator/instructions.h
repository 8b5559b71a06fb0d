// The functions of cuda/products/instructions.cuh, for the host compiler.
#pragma once

#include "emulator/cuda.h"
#include "include/floats.h"

// A warp's instruction knows its caller's line, so that lanes at different ones are told apart.
#define JF_CALL_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace emulator {

inline float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

}  // namespace emulator

namespace jf::ptx {

inline char* shared_memory() { return emulator::dynamic_shared(); }

inline unsigned shared_address(const void* at) { return emulator::shared_offset(at); }

template <class T>
[[gnu::always_inline]] inline void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                            unsigned b1, JF_CALL_SITE) {
  static_assert(std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>);
  emulator::multiply({file, line}, std::is_same_v<T, Half>, sums, a, uint64_t{b1} << 32 | b0);
}

template <bool kTransposed, int kCount>
[[gnu::always_inline]] inline void load_matrices(unsigned (&to)[kCount], const void* row,
                                                 JF_CALL_SITE) {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4);
  emulator::load_matrices({file, line}, kTransposed, kCount, to, row);
}

[[gnu::always_inline]] inline void copy_async(void* to, const void* from, bool reads) {
  emulator::copy_async(to, from, reads);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <class T>
unsigned packed(float low, float high) {
  return unsigned{T(high).bits} << 16 | T(low).bits;
}

template <class T>
unsigned add_zero_times(unsigned sums, unsigned factors) {
  const auto of = [&](int shift) {
    return float(bit_cast<T>(uint16_t(sums >> shift))) +
           0 * float(bit_cast<T>(uint16_t(factors >> shift)));
  };
  return packed<T>(of(0), of(16));
}

inline float greater(float a, float b) { return max(a, b); }

inline float quick_exp2(float x) { return emulator::flushed(__builtin_exp2f(x)); }

inline float quick_reciprocal(float x) { return emulator::flushed(1 / emulator::flushed(x)); }

}  // namespace jf::ptx

#undef JF_CALL_SITE
