// Compiles the kernel in the file that JF_KERNEL_FILE names for every target, and chooses
// among them at run time.
//
// The tuned targets take rows of float32, float16 and bfloat16. Small ones, which tell each dtype
// at run time, take float64 and older processors. JF_VECTOR_BYTES puts portable vectors of that
// size in place of x86-64's. JF_ONLY_AVX2, JF_ONLY_AVX512 and JF_ONLY_PORTABLE leave out the
// targets that such a processor never runs.
#pragma once

#include <utility>

#include "cpu/simd/elements.h"
#include "cpu/simd/worker.h"
#include "cpu/streams.h"
#include "include/cells.h"

namespace jf::products {
template <class Real>
struct Multiplier;
template <class Real>
class Factor;
}  // namespace jf::products

#define JF_PRAGMA_TEXT(text) _Pragma(#text)
#define JF_PRAGMA(text) JF_PRAGMA_TEXT(text)
#define JF_UNROLL _Pragma("GCC unroll 16")
#define JF_EACH(k, count) JF_UNROLL for (int k = 0; k < (count); ++k)
#ifdef __clang__
#define JF_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define JF_VECTOR_OR_MEMORY "v"  // given the choice, clang would always go through memory
#else
#define JF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Mask{__VA_ARGS__})
#define JF_VECTOR_OR_MEMORY "vm"
#endif

#if !defined(__x86_64__) && !defined(JF_VECTOR_BYTES)
#define JF_VECTOR_BYTES 16
#endif

#if !defined(JF_VECTOR_BYTES) && !defined(JF_ONLY_PORTABLE)
#define JF_WITH_AVX 1
#else
#define JF_WITH_AVX 0
#endif
#if !JF_WITH_AVX || !(defined(JF_ONLY_AVX2) || defined(JF_ONLY_AVX512))
#define JF_WITH_BASELINE 1
#else
#define JF_WITH_BASELINE 0
#endif

#if JF_WITH_BASELINE
#define JF_TARGET any_float
#define JF_WIDTH 16
#define JF_DOUBLE 0
#define JF_TUNED 0
#include "cpu/simd/target.h"

#define JF_TARGET any_double
#define JF_WIDTH 16
#define JF_DOUBLE 1
#define JF_TUNED 0
#include "cpu/simd/target.h"
#endif

#ifdef JF_VECTOR_BYTES
#define JF_TARGET portable
#define JF_WIDTH JF_VECTOR_BYTES
#define JF_DOUBLE 0
#define JF_TUNED 1
#include "cpu/simd/target.h"
#endif

#if JF_WITH_AVX
#define JF_TARGET avx2_double
#define JF_WIDTH 32
#define JF_DOUBLE 1
#define JF_TUNED 0
#define JF_FEATURES "avx2,fma,bmi,bmi2,f16c"
#include "cpu/simd/target.h"
#endif

#if JF_WITH_AVX && !defined(JF_ONLY_AVX512)
#define JF_TARGET avx2
#define JF_WIDTH 32
#define JF_DOUBLE 0
#define JF_TUNED 1
#define JF_FEATURES "avx2,fma,bmi,bmi2,f16c"
#include "cpu/simd/target.h"
#endif

#if JF_WITH_AVX && !defined(JF_ONLY_AVX2)
#define JF_TARGET avx512
#define JF_WIDTH 64
#define JF_DOUBLE 0
#define JF_TUNED 1
#define JF_FEATURES "avx2,fma,bmi,bmi2,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#include "cpu/simd/target.h"
#endif

namespace jf {

template <class Variant, class Step>
void run_variant(Device& device, const Step& step, const Work& work) {
  const auto kernel = [](const void* operands, Worker& worker) {
    compute(Variant{}, *static_cast<const Step*>(operands), worker);
  };
  run_team(device, work, kernel, &step);
}

// False if no tuned target is allowed.
template <class T, class Step>
bool run_tuned(Device& device, const Step& step, const Work& work) {
#ifdef JF_VECTOR_BYTES
  return run_variant<portable::Variant<T>>(device, step, work), true;
#endif
#if JF_WITH_AVX && !defined(JF_ONLY_AVX2)
  if (kIsa == Isa::Avx512) return run_variant<avx512::Variant<T>>(device, step, work), true;
#endif
#if JF_WITH_AVX && !defined(JF_ONLY_AVX512)
  if (kIsa != Isa::Portable) return run_variant<avx2::Variant<T>>(device, step, work), true;
#endif
  return false;
}

template <class T>
bool all_hold(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    const bool holds = std::is_same_v<T, AnyFloat> ? tensor.dtype != DType::Float64
                                                   : tensor.dtype == dtype_of<T>();
    if (tensor.present && !holds) return false;
  }
  return true;
}

template <class Step>
void compute_in_double(Device& device, const Step& step, const Work& work) {
#if JF_WITH_BASELINE
  if (!JF_WITH_AVX || kIsa == Isa::Portable)
    return run_variant<any_double::Variant<AnyFloat>>(device, step, work);
#endif
#if JF_WITH_AVX
  run_variant<avx2_double::Variant<AnyFloat>>(device, step, work);
#endif
}

// Runs a step in float32. It has a tuned variant for each of Ts, in which the tensors in `same` are
// of that type and those in `wide` are float32.
template <class... Ts, class Step>
void compute_in_float(Device& device, const Step& step, const Work& work,
                      std::initializer_list<Tensor> same, std::initializer_list<Tensor> wide) {
  if (all_hold<float>(wide) && ((all_hold<Ts>(same) && run_tuned<Ts>(device, step, work)) || ...))
    return;
#if JF_WITH_BASELINE
  run_variant<any_float::Variant<AnyFloat>>(device, step, work);
#else
  compute_in_double(device, step, work);
#endif
}

}  // namespace jf
