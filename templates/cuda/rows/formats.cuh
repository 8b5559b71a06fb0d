// How a thread holds its part of a row, and moves that from and to a tensor.
#pragma once

#include "cuda/warp.cuh"

// For each element of a thread's part. Unrolled, so that the part stays in registers.
#define JF_EACH(k, size) _Pragma("unroll") for (int k = 0; k < (size); ++k)
#define JF_ROLLED _Pragma("unroll 1")

namespace jf {

JF_INLINE float sigmoid(float x) { return 1 / (1 + ::expf(-x)); }

namespace teams {

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Row {
  T items[kSize];

  JF_DEVICE T& operator[](int k) { return items[k]; }
  JF_DEVICE const T& operator[](int k) const { return items[k]; }
};

// A thread's columns in one chunk of a row: kRuns runs of kRun. The width is a multiple of kRun.
template <int kRuns, int kRun>
struct Columns {
  int width, chunk;
  int first, gap;  // where its first run starts in a chunk, and how far on each other one does
  int span;        // of a chunk

  JF_DEVICE bool remains() const { return chunk * span < width; }
  JF_DEVICE void advance() { ++chunk; }
  JF_DEVICE bool has(int k) const { return run_of(k) < width; }

  // A thread beyond the row's end reads its start, so that it can take part in shuffles.
  JF_DEVICE i64 operator[](int k) const { return unsigned(has(k) ? run_of(k) : 0) + k % kRun; }

 private:
  JF_DEVICE int run_of(int k) const { return chunk * span + first + k / kRun * gap; }
};

// An accessor reads and writes the row that starts at element `start`, or reads one number. A load
// has two halves, so that several can be in flight: `fetch` waits for nothing, and `widened` makes
// numbers of what that gave. A row is fetched only if it is `wanted`, and need not exist otherwise.
template <class Halves>
struct Accessor : Halves {
  template <class Tensor, class... Place>
  JF_DEVICE static auto load(const Tensor& tensor, const Place&... place) {
    return Halves::widened(tensor, Halves::fetch(tensor, place...));
  }
};

// Single elements of any dtype, as a Number.
template <class Number>
struct AnyNumber {
  // If both sizes shared their registers, a move would wait for each load.
  struct Element {
    u64 wide;
    unsigned narrow;
  };

  template <class... Ts>
  JF_DEVICE static Element fetch(const Array<Ts...>& tensor, i64 index) {
    const int bytes = tensor.visit(Size{});
    const char* const at = tensor.data + index * bytes;
    Element element{};
    if (bytes == 8 && ((sizeof(Ts) == 8) || ...)) element.wide = *as<uint64_t>(at);
    if (bytes == 4 && ((sizeof(Ts) == 4) || ...)) element.narrow = *as<uint32_t>(at);
    if (bytes == 2 && ((sizeof(Ts) == 2) || ...)) element.narrow = *as<uint16_t>(at);
    if (bytes == 1 && ((sizeof(Ts) == 1) || ...)) element.narrow = *as<uint8_t>(at);
    return element;
  }

  template <class Tensor>
  JF_DEVICE static Number widened(const Tensor& tensor, const Element& element) {
    return tensor.visit(Widen{element});
  }

 private:
  template <class T>
  JF_DEVICE static const T* as(const char* at) {
    return reinterpret_cast<const T*>(at);
  }

  struct Size {
    template <class T>
    JF_INLINE int operator()(T*) const {
      return sizeof(T);
    }
  };

  struct Widen {
    Element element;
    JF_INLINE Number operator()(bool*) const { return element.narrow != 0; }
    template <class T>
    JF_INLINE Number operator()(T*) const {
      return Number(sizeof(T) == 8 ? bit_cast<T>(element.wide) : bit_cast<T>(u64(element.narrow)));
    }
  };
};

template <class Number>
using Numbers = Accessor<AnyNumber<Number>>;

// It wraps round, as a row that is not wanted may be anywhere.
template <class Tensor>
JF_DEVICE uint4* vector_at(const Tensor& tensor, u64 bytes) {
  return reinterpret_cast<uint4*>(uintptr_t(tensor.data) + bytes);
}

// Rows of T, which is float or a 16-bit float, 16 bytes at a time. A thread has 8 columns.
template <class T>
struct Vectors {
  static constexpr int kEach = 16 / sizeof(T), kVectors = 8 / kEach;
  using Bits = Row<unsigned, 4 * kVectors>;

  template <class Tensor, class Columns>
  JF_DEVICE static Bits fetch(const Tensor& tensor, u64 start, const Columns& columns,
                              bool wanted = true) {
    Bits bits;
    JF_EACH(part, kVectors) {
      const uint4 vector = platform::load_vector(at(tensor, start + columns[kEach * part]), wanted);
      memcpy(&bits[4 * part], &vector, sizeof(vector));
    }
    return bits;
  }

  template <class Tensor, int kWords>
  JF_DEVICE static Row<float, 8> widened(const Tensor&, const Row<unsigned, kWords>& bits) {
    Row<float, 8> row;
    if constexpr (sizeof(T) == 4) {
      JF_EACH(k, 8) row[k] = bit_cast<float>(bits[k]);
    } else {
      JF_EACH(k, 8) row[k] = bit_cast<T>(uint16_t(bits[k / 2] >> k % 2 * 16));
    }
    return row;
  }

  template <class Tensor, class Columns>
  JF_DEVICE static void store(const Tensor& tensor, i64 start, const Columns& columns,
                              const Row<float, 8>& row) {
    JF_EACH(part, kVectors) {
      uint4 bits;
      bits.x = word(row, 4 * part), bits.y = word(row, 4 * part + 1);
      bits.z = word(row, 4 * part + 2), bits.w = word(row, 4 * part + 3);
      if (columns.has(kEach * part))
        platform::store_vector(at(tensor, start + columns[kEach * part]), bits);
    }
  }

  template <class Tensor>
  JF_DEVICE static T fetch(const Tensor& tensor, i64 index) {
    return reinterpret_cast<const T*>(tensor.data)[index];
  }

  template <class Tensor>
  JF_DEVICE static float widened(const Tensor&, T value) {
    return value;
  }

 private:
  template <class Tensor>
  JF_DEVICE static uint4* at(const Tensor& tensor, u64 index) {
    return vector_at(tensor, index * sizeof(T));
  }

  JF_DEVICE static unsigned word(const Row<float, 8>& row, int number) {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<unsigned>(row[number]);
    } else {
      return rounded_pair<T>(row[2 * number], row[2 * number + 1]);
    }
  }
};

// The Vectors of whichever dtype a tensor has.
struct AnyVectors : AnyNumber<float> {
  using Bits = Vectors<float>::Bits;
  using AnyNumber::fetch;
  using AnyNumber::widened;

  template <class Tensor, class Columns>
  JF_DEVICE static Bits fetch(const Tensor& tensor, u64 start, const Columns& columns,
                              bool wanted = true) {
    const bool wide = tensor.dtype == DType::Float32;
    Bits bits;
    JF_EACH(part, 2) {
      const uint4* const at = vector_at(tensor, (start + columns[4 * part]) * (wide ? 4 : 2));
      const uint4 vector = platform::load_vector(at, wanted && (wide || part == 0));
      memcpy(&bits[4 * part], &vector, sizeof(vector));
    }
    return bits;
  }

  template <class Tensor>
  JF_DEVICE static Row<float, 8> widened(const Tensor& tensor, const Bits& bits) {
    if (tensor.dtype == DType::Float32) return Vectors<float>::widened(tensor, bits);
    if (tensor.dtype == DType::Float16) return Vectors<Half>::widened(tensor, bits);
    return Vectors<BFloat16>::widened(tensor, bits);
  }

  template <class Tensor, class Columns>
  JF_DEVICE static void store(const Tensor& tensor, i64 start, const Columns& columns,
                              const Row<float, 8>& row) {
    if (tensor.dtype == DType::Float32) return Vectors<float>::store(tensor, start, columns, row);
    if (tensor.dtype == DType::Float16) return Vectors<Half>::store(tensor, start, columns, row);
    Vectors<BFloat16>::store(tensor, start, columns, row);
  }
};

// Any dtype that Real can hold, at any address.
template <class Real>
struct Elements {
  template <class... Ts, int kRuns>
  JF_DEVICE static Row<Real, kRuns> load(const Array<Ts...>& tensor, i64 start,
                                         const Columns<kRuns, 1>& columns) {
    Row<Real, kRuns> row{};
    visit(tensor, [&](auto* data) { JF_EACH(k, kRuns) row[k] = data[start + columns[k]]; });
    return row;
  }

  template <class... Ts, int kRuns>
  JF_DEVICE static void store(const Array<Ts...>& tensor, i64 start,
                              const Columns<kRuns, 1>& columns, const Row<Real, kRuns>& row) {
    visit(tensor, [&](auto* data) {
      using T = std::remove_pointer_t<decltype(data)>;
      JF_EACH(k, kRuns) if (columns.has(k)) data[start + columns[k]] = T(row[k]);
    });
  }

  template <class... Ts>
  JF_DEVICE static Real load(const Array<Ts...>& tensor, i64 index) {
    Real value{};
    visit(tensor, [&](auto* data) { value = data[index]; });
    return value;
  }

  template <class Tensor, int kRuns>
  JF_DEVICE static Row<Real, kRuns> fetch(const Tensor& tensor, i64 start,
                                          const Columns<kRuns, 1>& columns, bool wanted = true) {
    return wanted ? load(tensor, start, columns) : Row<Real, kRuns>{};
  }

  template <class Tensor>
  JF_DEVICE static Real fetch(const Tensor& tensor, i64 index) {
    return load(tensor, index);
  }

  template <class Tensor, class Value>
  JF_DEVICE static Value widened(const Tensor&, const Value& value) {
    return value;
  }

 private:
  template <class T, class Use>
  JF_DEVICE static bool visited(DType dtype, char* data, Use use) {
    if constexpr (sizeof(T) <= sizeof(Real)) {
      if (dtype == dtype_of<T>()) return use(reinterpret_cast<T*>(data)), true;
    }
    return false;
  }

  template <class... Ts, class Use>
  JF_DEVICE static void visit(const Array<Ts...>& tensor, Use use) {
    (void)(visited<Ts>(tensor.dtype, tensor.data, use) || ...);
  }
};

// What a call's rows allow. Each of the first three has rows of that dtype, in whole vectors.
enum class Fit { Float32, Float16, Bfloat16, Floats, Doubles };

// A compiled variant of a kernel. `Wide` is for tensors that are float32 when the others are
// narrow. A thread has room for the loads of kRoom rows.
template <Fit kSuited, class Number, class OwnAccess, class WideAccess, int kRuns, int kRun,
          int kRoom>
struct Format {
  using Real = Number;
  using Own = OwnAccess;
  using Wide = WideAccess;
  using Columns = teams::Columns<kRuns, kRun>;
  static constexpr int kSize = kRuns * kRun;
  static constexpr bool kVectors = kRun > 1;

  // The iterations that a thread runs side by side, if each loads kRows rows at once.
  template <int kRows>
  static constexpr int kTurns = kRoom >= 4 * kRows   ? 4
                                : kRoom >= 2 * kRows ? 2
                                                     : 1;

  static bool suits(Fit fit) { return kVectors ? fit == kSuited : fit <= kSuited; }

  // Each run lies next to those of the neighbouring lanes.
  JF_DEVICE static Columns columns(int width, int lane, int lanes, Fit) {
    return {width, 0, lane * kRun, lanes * kRun, lanes * kSize};
  }
};

template <class T>
using Words = Accessor<Vectors<T>>;

struct Float32 : Format<Fit::Float32, float, Words<float>, Words<float>, 2, 4, 4> {};
struct Float16 : Format<Fit::Float16, float, Words<Half>, Words<float>, 1, 8, 8> {};
struct Bfloat16 : Format<Fit::Bfloat16, float, Words<BFloat16>, Words<float>, 1, 8, 8> {};
struct Floats : Format<Fit::Floats, float, Elements<float>, Elements<float>, 2, 1, 1> {};
struct Doubles : Format<Fit::Doubles, double, Elements<double>, Elements<double>, 1, 1, 1> {};

// Serves the phases of the first three, so that those are compiled once.
struct Packed : Format<Fit::Floats, float, Accessor<AnyVectors>, Words<float>, 2, 4, 2> {
  JF_DEVICE static Columns columns(int width, int lane, int lanes, Fit fit) {
    const bool narrow = fit != Fit::Float32;
    return {width, 0, lane * (narrow ? 8 : 4), narrow ? 4 : lanes * 4, lanes * kSize};
  }
};

}  // namespace teams
}  // namespace jf
