// Turns run-time dtypes and flags into the template arguments of a compiled variant.
#pragma once

#include "include/tensor.h"

namespace jf {

template <class T, class... Rest>
struct among {
  DType dtype;

  explicit among(const Tensor& tensor) : dtype(tensor.dtype) {}
  explicit among(DType which) : dtype(which) {}

  // The dtype has been checked, unless the tensor is absent; then any variant will do.
  template <class Use>
  void choose(Use&& use) const {
    if constexpr (sizeof...(Rest) > 0) {
      if (dtype != dtype_of<T>()) return among<Rest...>(dtype).choose(use);
    }
    use(T{});
  }
};

struct flag {
  bool value;

  explicit flag(bool set) : value(set) {}

  template <class Use>
  void choose(Use&& use) const {
    value ? use(std::true_type{}) : use(std::false_type{});
  }
};

// dispatch(choices..., use) calls `use` with a value of the chosen type for each choice.
template <class... Chosen, class First, class... Rest>
void dispatch(const First& first, const Rest&... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    first(Chosen{}...);
  } else {
    first.choose([&](auto chosen) { dispatch<Chosen..., decltype(chosen)>(rest...); });
  }
}

using among_reals = among<float, Half, BFloat16, double>;

}  // namespace jf
