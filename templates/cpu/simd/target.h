// Compiles the vector code and an op's kernels for one target. targets.h includes this once for
// each, so neither it nor what it includes has a guard.
//
//   JF_TARGET    its namespace
//   JF_WIDTH     the size of its vectors
//   JF_DOUBLE    whether it computes in float64
//   JF_TUNED     whether it is compiled for one dtype at a time, with unrolled loops
//   JF_FEATURES  on x86-64, the instructions that it may use beyond the baseline

#ifdef JF_FEATURES
#define JF_X86 (!JF_DOUBLE)  // whether the assembly applies, which is all for float32
#ifdef __clang__
JF_PRAGMA(clang attribute push(__attribute__((target(JF_FEATURES))), apply_to = function))
#else
#pragma GCC push_options
JF_PRAGMA(GCC target(JF_FEATURES))
#endif
#else
#define JF_X86 0
#endif

namespace jf::JF_TARGET {

using Real = std::conditional_t<JF_DOUBLE, double, float>;

// Chooses a kernel: this target's, for rows of T.
template <class T>
struct Variant {};

extern const products::Multiplier<Real> kMultiplier;

#include "cpu/simd/vectors.h"
#include "cpu/simd/access.h"
#include "cpu/simd/functions.h"
#include "cpu/simd/draws.h"
#include "cpu/simd/loops.h"
#include "cpu/simd/recurrence.h"

}  // namespace jf::JF_TARGET

#include JF_KERNEL_FILE

#if defined(JF_FEATURES) && defined(__clang__)
#pragma clang attribute pop
#elif defined(JF_FEATURES)
#pragma GCC pop_options
#endif

#undef JF_TARGET
#undef JF_WIDTH
#undef JF_DOUBLE
#undef JF_TUNED
#undef JF_FEATURES
#undef JF_X86
