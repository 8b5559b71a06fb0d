// What a package tells the binding about its ops. It includes nothing of torch, whose headers take
// longer to compile than a small op.
#pragma once

#include <initializer_list>

#include "include/call.h"

namespace jf {

enum class Type { Tensor, Tensors, HostTensor, Int, Ints, Float, Bool };

struct Parameter {
  const char* name;
  Type type;
  bool optional;
  bool is_mutable = false;
};

struct Signature {
  const char* name;
  const Parameter* parameters;
  int parameter_count;
  const bool* optional_results;
  int result_count;
  void (*enter)(Call&);
  bool updates = false;  // some parameter is mutable
};

// Takes the arguments off torch's stack, runs the op, and puts its results there.
void invoke(const Signature& signature, u64* stack);

template <const Signature& kSignature>
void boxed(u64* stack, u64, u64) {
  invoke(kSignature, stack);
}

// For an op with a mutable argument, in a call with a lazily negated or conjugated tensor. Torch's
// own fallback would update a copy, and take the op's first result for that copy.
void refuse_lazy(const Signature& signature, u64* stack);

template <const Signature& kSignature>
void boxed_refusal(u64* stack, u64, u64) {
  refuse_lazy(kSignature, stack);
}

struct Definition {
  const char* name;
  const char* schema;
  void (*kernel)(u64*, u64, u64);
  bool always_has_tensor;
  bool capturable;  // in a CUDA graph
  void (*on_lazy)(u64*, u64, u64) = nullptr;
};

// Called once, as the library loads. Always true.
bool register_ops(const char* space, std::initializer_list<Definition> ops);

}  // namespace jf
