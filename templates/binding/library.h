// What an op's registration needs. Only LibTorch's stable ABI is used, here and in call.cpp.
#pragma once

#include <stdlib.h>
#include <torch/csrc/stable/library.h>

#include <string>

#include "include/call.h"

// The library that serves CPU tensors, by either back end, also defines the ops.
#ifdef JF_CUDA_TENSORS
#define JF_DEFINES_OPS 0
#define JF_LIBRARY_IMPL(space, library) STABLE_TORCH_LIBRARY_IMPL(space, CUDA, library)
#else
#define JF_DEFINES_OPS 1
#define JF_LIBRARY_IMPL(space, library) STABLE_TORCH_LIBRARY_IMPL(space, CPU, library)
#endif

namespace jf {

enum class Type { Tensor, Tensors, HostTensor, Int, Ints, Float, Bool };

struct Parameter {
  const char* name;
  Type type;
  bool optional;
};

struct Signature {
  const char* name;
  const Parameter* parameters;
  int parameter_count;
  const bool* optional_results;
  int result_count;
  void (*enter)(Call&);
};

// When jagforge.load() replaces the kernels of a loaded file, it lists the ops that exist already.
inline bool is_defined(const char* op) {
  const char* const names = getenv("JAGFORGE_INTERNAL_DEFINED");
  return names && strstr(names, (std::string(" ") + op + " ").c_str());
}

// Takes the arguments off the stack, runs the op, and puts its results there.
void invoke(const Signature& signature, StableIValue* stack);

template <const Signature& kSignature>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  invoke(kSignature, stack);
}

}  // namespace jf
