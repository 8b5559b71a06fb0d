// Tensors as kernels see them: a pointer, sizes and a dtype, with nothing of torch.
#pragma once

#include "include/draws.h"
#include "include/log_buckets.h"
#include "include/floats.h"

// X(enumerator, name in torch, bytes)
#define JF_DTYPES(X)                     \
  X(Bool, bool, 1)                       \
  X(Uint8, uint8, 1)                     \
  X(Int8, int8, 1)                       \
  X(Int16, int16, 2)                     \
  X(Int32, int32, 4)                     \
  X(Int64, int64, 8)                     \
  X(Uint16, uint16, 2)                   \
  X(Uint32, uint32, 4)                   \
  X(Uint64, uint64, 8)                   \
  X(Float16, float16, 2)                 \
  X(Bfloat16, bfloat16, 2)               \
  X(Float32, float32, 4)                 \
  X(Float64, float64, 8)                 \
  X(Complex32, complex32, 4)             \
  X(Complex64, complex64, 8)             \
  X(Complex128, complex128, 16)          \
  X(Float8_e4m3fn, float8_e4m3fn, 1)     \
  X(Float8_e4m3fnuz, float8_e4m3fnuz, 1) \
  X(Float8_e5m2, float8_e5m2, 1)         \
  X(Float8_e5m2fnuz, float8_e5m2fnuz, 1)

namespace jf {

#define JF_ENUMERATOR(enumerator, name, bytes) enumerator,
enum class DType : uint8_t { JF_DTYPES(JF_ENUMERATOR) };
#undef JF_ENUMERATOR

inline i64 bytes_of(DType dtype) {
#define JF_BYTES(enumerator, name, bytes) bytes,
  static constexpr uint8_t kBytes[] = {JF_DTYPES(JF_BYTES)};
#undef JF_BYTES
  return kBytes[int(dtype)];
}

template <class T>
JF_INLINE constexpr DType dtype_of() {
  if (std::is_same_v<T, bool>) return DType::Bool;
  if (std::is_same_v<T, uint8_t>) return DType::Uint8;
  if (std::is_same_v<T, int8_t>) return DType::Int8;
  if (std::is_same_v<T, int16_t>) return DType::Int16;
  if (std::is_same_v<T, int32_t>) return DType::Int32;
  if (std::is_same_v<T, int64_t>) return DType::Int64;
  if (std::is_same_v<T, uint16_t>) return DType::Uint16;
  if (std::is_same_v<T, uint32_t>) return DType::Uint32;
  if (std::is_same_v<T, Half>) return DType::Float16;
  if (std::is_same_v<T, BFloat16>) return DType::Bfloat16;
  return std::is_same_v<T, float> ? DType::Float32 : DType::Float64;
}

// The dtype in which rows of this one are computed.
inline DType wide(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

inline i64 fraction_bits(DType dtype) {
  if (dtype == DType::Float16) return 10;
  return dtype == DType::Bfloat16 ? 7 : dtype == DType::Float32 ? 23 : 52;
}

// The real type whose values a summable dtype holds, one or (if complex) two to an element.
inline DType real_part(DType dtype) {
  if (dtype == DType::Complex32) return DType::Float16;
  if (dtype == DType::Complex64) return DType::Float32;
  return dtype == DType::Complex128 ? DType::Float64 : dtype;
}

template <class T, class Value>
JF_INLINE bool fits_in(Value value) {
  return Value(T(value)) == value && (std::is_signed_v<Value> || i64(value) >= 0);
}

// An empty optional list counts as absent.
template <class T>
struct Span {
  const T* items;
  i64 size;
  bool present;

  JF_INLINE const T& operator[](i64 index) const { return items[index]; }
};

using Ints = Span<i64>;

JF_INLINE i64 sum(const Ints& values) {
  i64 total = 0;
  for (i64 index = 0; index < values.size; ++index) total = saturating_add(total, values[index]);
  return total;
}

// Of the entries in [first, last) that exist.
JF_INLINE i64 product(const Ints& values, i64 first, i64 last) {
  i64 total = 1;
  for (i64 index = max<i64>(first, 0); index < min(last, values.size); ++index) {
    total = saturating_mul(total, values[index]);
  }
  return total;
}

JF_INLINE i64 largest(const Ints& values) {
  i64 most = 0;
  for (i64 index = 0; index < values.size; ++index) most = max(most, values[index]);
  return most;
}

// A number that has each power of two as a factor that all of the values have.
inline i64 bits_of_any(const Ints& values) {
  i64 bits = 0;
  for (i64 index = 0; index < values.size; ++index) bits |= values[index];
  return bits;
}

// `rows` rows of `width` elements, `stride` elements apart. Only a part of a larger tensor can have
// a stride other than its width. An absent tensor is all zeros.
struct Tensor {
  char* data;
  const i64* sizes;  // host memory
  i64 rows;
  i64 width;
  i64 stride;
  int32_t handle;  // the binding's number for it
  int16_t dim;
  DType dtype;
  bool present;

  i64 numel() const { return rows * width; }
  i64 row_bytes() const { return saturating_mul(width, bytes_of(dtype)); }
  i64 stride_bytes() const { return saturating_mul(stride, bytes_of(dtype)); }
  Ints sizes_from(i64 first) const { return {sizes + first, dim - first, true}; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  Tensor flattened() const {
    Tensor flat = *this;
    flat.rows = numel();
    flat.width = flat.stride = 1;
    return flat;
  }

  // With its first `dims` dimensions as one.
  Tensor merged(i64 dims) const {
    Tensor result = *this;
    result.rows = product(sizes_from(0), 0, dims);
    result.width = result.stride = product(sizes_from(0), dims, dim);
    return present ? result : *this;
  }

  // For tensors of integers.
  bool fits(i64 value) const {
    const bool is_signed = dtype >= DType::Int8 && dtype <= DType::Int64;
    const i64 bits = 8 * bytes_of(dtype) - is_signed;
    return !present || bits >= 63 || value >> bits == 0 || (is_signed && value >> bits == -1);
  }
};

using TensorList = Span<Tensor>;

inline TensorList as_list(const Tensor& tensor) { return {&tensor, 1, true}; }

inline bool holds_double(const Tensor& tensor) {
  return tensor.present && tensor.dtype == DType::Float64;
}

inline bool holds_double(const TensorList& list) {
  for (i64 item = 0; item < list.size; ++item) {
    if (holds_double(list[item])) return true;
  }
  return false;
}

// Rows that go from `source` to `target`, if that is present.
struct Move {
  Tensor target;
  Tensor source;
};

// The target is taken as `rows` rows like those of the source, whatever its shape.
inline Move move_rows(Tensor target, i64 rows, const Tensor& source) {
  target.rows = rows;
  target.width = target.stride = source.width;
  return {target, source};
}

constexpr int kMaxMoves = 8;  // in one step; the checker allows no more

// The elements of a tensor whose dtype is one of Ts. With one, accesses compile to plain loads and
// stores; with several, each tests the dtype.
template <class... Ts>
struct Array {
  char* data;
  i64 rows;
  i64 extent;  // every element's position is below it
  DType dtype;
  bool present;

  Array() = default;
  JF_INLINE Array(const Tensor& tensor)
      : data(tensor.data),
        rows(tensor.rows),
        extent(tensor.rows && tensor.width ? u64(tensor.rows - 1) * tensor.stride + tensor.width : 0),
        dtype(tensor.dtype),
        present(tensor.present) {}

  // Calls `use` with a typed pointer to the data.
  template <class Use>
  JF_INLINE auto visit(Use use) const {
    return visit_among<Use, Ts...>(use);
  }

  JF_INLINE auto operator[](i64 index) const { return visit(Load{index}); }
  JF_INLINE u64 bits(i64 index) const { return visit(LoadBits{index}); }

  template <class Value>
  JF_INLINE void store(i64 index, Value value) const {
    visit(Store<Value>{index, value});
  }

  template <class Value>
  JF_INLINE bool fits(Value value) const {
    return visit(Fits<Value>{value}) || !present;
  }

 private:
  template <class Use, class T, class... Rest>
  JF_INLINE auto visit_among(Use use) const {
    if constexpr (sizeof...(Rest) > 0) {
      if (dtype != dtype_of<T>()) return visit_among<Use, Rest...>(use);
    }
    return use(reinterpret_cast<T*>(data));
  }

  struct Load {
    i64 index;
    // Any byte but 0 is true: a bool tensor may be a view of other data.
    JF_INLINE bool operator()(bool* at) const { return reinterpret_cast<uint8_t*>(at)[index] != 0; }
    template <class T>
    JF_INLINE std::conditional_t<std::is_integral_v<T>, i64, double> operator()(T* at) const {
      return at[index];
    }
  };

  struct LoadBits {
    i64 index;
    template <class T>
    JF_INLINE u64 operator()(T* at) const {
      return std::make_unsigned_t<T>(at[index]);
    }
  };

  template <class Value>
  struct Store {
    i64 index;
    Value value;
    template <class T>
    JF_INLINE void operator()(T* at) const {
      at[index] = T(value);
    }
  };

  template <class Value>
  struct Fits {
    Value value;
    template <class T>
    JF_INLINE bool operator()(T*) const {
      return fits_in<T>(value);
    }
  };
};

using IndexArray = Array<int32_t, int64_t>;

template <class... Ts>
struct List : TensorList {
  JF_INLINE List(const TensorList& list) : TensorList(list) {}
  JF_INLINE Array<Ts...> operator[](i64 index) const { return items[index]; }

  // For the parts of one tensor: where an element of a part is in the whole.
  JF_INLINE i64 origin(i64 part, i64 position) const {
    return (*this)[part].visit(Distance{items[0].data}) + position;
  }

 private:
  struct Distance {
    const char* base;
    template <class T>
    JF_INLINE i64 operator()(T* at) const {
      return at - reinterpret_cast<const T*>(base);
    }
  };
};

// The last position in [low, high] whose entry is at most `key`, or `low` if there is none. The
// entries never fall and are not negative.
template <class Table>
JF_INLINE i64 last_at_most(const Table& table, i64 low, i64 high, u64 key) {
  for (i64 size = high - low + 1; size > 1;) {
    const i64 half = size / 2;
    low += u64(table[low + half]) <= key ? half : 0;
    size -= half;
  }
  return low;
}

struct SearchOffsets {
  i64 size;
  u64 key;
  template <class T>
  JF_INLINE i64 operator()(const T* table) const {
    return size ? last_at_most(table, 0, size - 1, key) : -1;
  }
};

// The language's search(), on offsets: their first entry is 0, so it is at most any key.
template <class... Ts>
JF_INLINE i64 search(const Array<Ts...>& offsets, u64 key) {
  return offsets.visit(SearchOffsets{offsets.rows, key});
}

}  // namespace jf
