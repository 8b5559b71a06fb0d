// The operands of add_up, on any device.
#pragma once

#include "include/call.h"

namespace jf {

// `count` real values. A term that is absent counts as zeros.
struct Addition {
  using Reals = Array<float, Half, BFloat16, double>;

  Reals target, terms[2];
  i64 count;

  JF_INLINE void operator()(i64 at) const {
    double sum = terms[0].present ? terms[0][at] : 0;
    if (terms[1].present) sum += terms[1][at];
    target.store(at, sum);
  }
};

// The elements of the tensors of a list, from first to last, as real values.
class RealValues {
 public:
  explicit RealValues(const TensorList& list) : list_(list) {}

  bool present() const { return list_.size && list_[0].present; }

  // How many values lie together from here on.
  i64 ahead() {
    while (item_ < list_.size && done_ == size_of(list_[item_])) ++item_, done_ = 0;
    return item_ < list_.size ? size_of(list_[item_]) - done_ : 0;
  }

  Addition::Reals take(i64 count) {
    Tensor rest = list_[item_];
    rest.dtype = real_part(rest.dtype);
    rest.data += done_ * bytes_of(rest.dtype);
    done_ += count;
    return rest;
  }

 private:
  static i64 size_of(const Tensor& tensor) {
    return tensor.numel() * (real_part(tensor.dtype) == tensor.dtype ? 1 : 2);
  }

  TensorList list_;
  i64 item_ = 0, done_ = 0;
};

// The three lists have equally many elements, but need not be cut into the same items.
template <class Use>
void for_each_addition(TensorList target, TensorList first, TensorList second, Use use) {
  RealValues to(target), from[] = {RealValues(first), RealValues(second)};
  while (i64 count = to.ahead()) {
    for (RealValues& term : from) count = term.present() ? min(count, term.ahead()) : count;
    const auto take = [&](RealValues& term) {
      return term.present() ? term.take(count) : Addition::Reals(Tensor{});
    };
    use(Addition{to.take(count), {take(from[0]), take(from[1])}, count});
  }
}

}  // namespace jf
