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
};

struct Signature {
  const char* name;
  const Parameter* parameters;
  int parameter_count;
  const bool* optional_results;
  int result_count;
  void (*enter)(Call&);
};

// Takes the arguments off torch's stack, runs the op, and puts its results there.
void invoke(const Signature& signature, u64* stack);

template <const Signature& kSignature>
void boxed(u64* stack, u64, u64) {
  invoke(kSignature, stack);
}

struct Definition {
  const char* name;
  const char* schema;
  void (*kernel)(u64*, u64, u64);
  bool always_has_tensor;
  bool capturable;  // in a CUDA graph
};

// Called once, as the library loads. Always true.
bool register_ops(const char* space, std::initializer_list<Definition> ops);

}  // namespace jf
