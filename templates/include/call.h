// One call of an op, as its host code sees it. The binding implements this on top of torch.
#pragma once

#include <initializer_list>

#include "include/tensor.h"

namespace jf {

// A failed check: which message, and the values that it shows.
struct Failure {
  static constexpr int kValues = 6;
  i64 site = -1;
  i64 values[kValues] = {};

  JF_INLINE explicit operator bool() const { return site >= 0; }
};

// Throws std::runtime_error, which reaches Python as RuntimeError.
[[noreturn]] void raise(const char* const* messages, const Failure& failure);

// torch's own thread pool. `run` gets a range of tasks, and must not throw.
int thread_count();
void run_in_parallel(i64 tasks, void (*run)(i64 begin, i64 end, void* context), void* context);

// A part of a shape: one size, or a list of them.
struct Extent {
  i64 size;
  Ints list;

  Extent(i64 one) : size(one), list{nullptr, 1, false} {}
  Extent(const Ints& several) : size(0), list{several.items, several.size, true} {}
};

// A float, or an integer that stays exact.
struct Number {
  double value;
  Maybe<i64> whole{};

  template <class T>
  Number(T number) : value(number) {
    if constexpr (std::is_integral_v<T>) whole = {number, true};
  }
};

// Sixteen bytes of copies of one element.
struct alignas(16) Fill {
  char bytes[16];
};

class Call {
 public:
  // Tensors are contiguous, aligned to their elements, and all on the call's device.
  union Argument {
    Tensor tensor;
    TensorList tensors;
    Ints ints;
    Maybe<u64> scalar;
  };

  const Tensor& tensor(int index) const { return arguments_[index].tensor; }
  const TensorList& tensors(int index) const { return arguments_[index].tensors; }
  const Ints& ints(int index) const { return arguments_[index].ints; }

  template <class T>
  T scalar(int index) const {
    const u64 bits = arguments_[index].scalar.value;
    if constexpr (std::is_same_v<T, double>) return bit_cast<double>(bits);
    return T(bits);
  }

  template <class T>
  Maybe<T> maybe(int index) const {
    return {scalar<T>(index), arguments_[index].scalar.present};
  }

  // For a call that needs a key and was given none. Only before anything is allocated, as the key
  // then counts among the arguments.
  void draw_key(int index);

  // Failing

  const char* const* messages = nullptr;

  template <class... Values>
  [[noreturn]] void fail(int site, Values... values) const {
    raise(messages, Failure{site, {i64(values)...}});
  }

  // For what has no entry among the op's messages. The text follows the op's name.
  [[noreturn, gnu::format(printf, 2, 3)]] void refuse(const char* format, ...) const;

  // Raises torch.OutOfMemoryError.
  [[noreturn]] void out_of_memory(const char* what) const;

  void require_dtype(const char* name, const Tensor&, std::initializer_list<DType> allowed) const;
  void require_dtype(const char* name, const TensorList&, std::initializer_list<DType>) const;

  // `number` as elements of `dtype`. It is refused if that dtype cannot hold it.
  Fill fill_of(DType dtype, Number number) const;

  // Memory. All of it is released with the call, except the tensors that are given back.

  Tensor allocate(DType dtype, std::initializer_list<Extent> shape);
  void* host_memory(i64 count, i64 bytes_each);

  template <class T>
  T* host_array(i64 count) {
    return static_cast<T*>(host_memory(count, sizeof(T)));
  }

  template <class Make>
  Ints list_of_ints(i64 count, Make make) {
    return list_of<i64>(count, make);
  }

  // For each size, the sum of those before it.
  Ints starts_of(const Ints& sizes) {
    i64 sum = 0;
    return list_of_ints(sizes.size, [&](i64 at) { return (sum += sizes[at]) - sizes[at]; });
  }

  template <class Make>
  TensorList list_of_tensors(i64 count, Make make) {
    return list_of<Tensor>(count, make);
  }

  // The type that a tensor of shape [0, sizes...] stands for. Its elements must not be read.
  static Tensor hollow(Tensor type) {
    if (!type.present || type.dim == 0) return type;
    ++type.sizes, --type.dim;
    type.rows = type.dim ? type.sizes[0] : 1;
    type.width = type.stride = product(type.sizes_from(0), 1, type.dim);
    return type;
  }
  TensorList hollow(const TensorList& types) {
    return types.present ? list_of_tensors(types.size, [&](i64 at) { return hollow(types[at]); }) : types;
  }

  // The parts of `whole`, whose sizes add up to its own. Side by side, they share their rows.
  TensorList split(const Tensor& whole, const Ints& rows, const Ints& widths, bool side_by_side);

  // Results, in the order of the schema.
  void give(const Tensor& result);
  void give(const TensorList& results);
  void give_as_list(std::initializer_list<Tensor> results);  // those that are present

  // For the device's side of the call

  int device_index() const { return device_index_; }
  void* stream() const;

  // Every tensor that the call holds, by its handle. The arguments come first.
  TensorList held() const;
  i64 argument_tensors() const { return argument_tensors_; }
  bool is_result(const Tensor& tensor) const;
  bool is_mutable(const Tensor& tensor) const;

 protected:
  Call() = default;
  ~Call() = default;

  Argument* arguments_ = nullptr;
  int device_index_ = -1;
  i64 argument_tensors_ = 0;

 private:
  template <class T, class Make>
  Span<T> list_of(i64 count, Make make) {
    T* items = host_array<T>(count);
    for (i64 index = 0; index < count; ++index) items[index] = make(index);
    return {items, count, count > 0};
  }
};

}  // namespace jf
