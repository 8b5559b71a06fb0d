// How a thread holds its part of a row, and moves that from and to a tensor.
#pragma once

#include "cuda/warp.cuh"

// For each element of a thread's part. Unrolled, so that the part stays in registers.
#define JF_EACH(k, size) _Pragma("unroll") for (int k = 0; k < (size); ++k)
#define JF_ROLLED _Pragma("unroll 1")
#define JF_TWICE _Pragma("unroll 2")  // so that more loads are in flight

namespace jf {

JF_INLINE float sigmoid(float x) { return 1 / (1 + ::expf(-x)); }

namespace teams {

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Row {
  T items[kSize];

  JF_DEVICE T& operator[](int k) { return items[k]; }
  JF_DEVICE const T& operator[](int k) const { return items[k]; }
};

// A thread's columns in one chunk of a row: kRuns runs of kRun, each next to those of its
// neighbours. The width is a multiple of kRun.
template <int kRuns, int kRun>
struct Columns {
  int width, chunk, lane, lanes;

  JF_DEVICE bool remains() const { return chunk * lanes * (kRuns * kRun) < width; }
  JF_DEVICE void advance() { ++chunk; }
  JF_DEVICE bool has(int k) const { return run_of(k) < width; }

  // A thread beyond the row's end reads its start, so that it can take part in shuffles.
  JF_DEVICE i64 operator[](int k) const { return unsigned(has(k) ? run_of(k) : 0) + k % kRun; }

 private:
  JF_DEVICE int run_of(int k) const { return ((chunk * kRuns + k / kRun) * lanes + lane) * kRun; }
};

// Each of the next three reads and writes the row that starts at element `start`, or one number.

// float32, 16 bytes at a time.
struct Words {
  template <class Tensor, int kRuns, int kRun>
  JF_DEVICE static Row<float, kRuns * kRun> load(const Tensor& tensor, i64 start,
                                                 const Columns<kRuns, kRun>& columns) {
    Row<float, kRuns * kRun> row;
    JF_EACH(part, kRuns * kRun / 4) {
      const uint4 bits =
          __ldg(reinterpret_cast<const uint4*>(at(tensor, start + columns[4 * part])));
      memcpy(&row[4 * part], &bits, sizeof(bits));
    }
    return row;
  }

  template <class Tensor, int kRuns, int kRun>
  JF_DEVICE static void store(const Tensor& tensor, i64 start, const Columns<kRuns, kRun>& columns,
                              const Row<float, kRuns * kRun>& row) {
    JF_EACH(part, kRuns * kRun / 4) {
      uint4 bits;
      memcpy(static_cast<void*>(&bits), &row[4 * part], sizeof(bits));
      if (columns.has(4 * part))
        *reinterpret_cast<uint4*>(at(tensor, start + columns[4 * part])) = bits;
    }
  }

  template <class Tensor>
  JF_DEVICE static float load(const Tensor& tensor, i64 index) {
    return *at(tensor, index);
  }

 private:
  template <class Tensor>
  JF_DEVICE static float* at(const Tensor& tensor, i64 index) {
    return reinterpret_cast<float*>(tensor.data) + index;
  }
};

// float16 or bfloat16, 16 bytes at a time.
struct HalfWords {
  template <class Tensor>
  JF_DEVICE static Row<float, 8> load(const Tensor& tensor, i64 start,
                                      const Columns<1, 8>& columns) {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(at(tensor, start + columns[0])));
    const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
    Row<float, 8> row;
    JF_EACH(k, 8) row[k] = widened(tensor.dtype, uint16_t(pairs[k / 2] >> k % 2 * 16));
    return row;
  }

  template <class Tensor>
  JF_DEVICE static void store(const Tensor& tensor, i64 start, const Columns<1, 8>& columns,
                              const Row<float, 8>& row) {
    if (!columns.has(0)) return;
    *reinterpret_cast<uint4*>(at(tensor, start + columns[0])) =
        tensor.dtype == DType::Float16 ? rounded<Half>(row) : rounded<BFloat16>(row);
  }

  template <class Tensor>
  JF_DEVICE static float load(const Tensor& tensor, i64 index) {
    return widened(tensor.dtype, *at(tensor, index));
  }

 private:
  template <class Tensor>
  JF_DEVICE static uint16_t* at(const Tensor& tensor, i64 index) {
    return reinterpret_cast<uint16_t*>(tensor.data) + index;
  }

  // A choice of values: a branch here would keep the next load from starting.
  JF_DEVICE static float widened(DType dtype, uint16_t bits) {
    Half half;
    BFloat16 brain;
    half.bits = brain.bits = bits;
    const float as_half = half, as_brain = brain;
    return dtype == DType::Float16 ? as_half : as_brain;
  }

  template <class T>
  JF_DEVICE static uint4 rounded(const Row<float, 8>& row) {
    const auto pair = [&](int k) { return T(row[k]).bits | unsigned(T(row[k + 1]).bits) << 16; };
    uint4 bits;
    bits.x = pair(0), bits.y = pair(2), bits.z = pair(4), bits.w = pair(6);
    return bits;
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

// What a call's rows allow, from the fastest to the most general.
enum class Fit { Float32, SixteenBits, Floats, Doubles };

// A compiled variant of a kernel. `Wide` is for tensors that are float32 when the others are
// narrow.
template <Fit kSuited, class Number, class OwnAccess, class WideAccess, int kRuns, int kRun>
struct Format {
  using Real = Number;
  using Own = OwnAccess;
  using Wide = WideAccess;
  using Columns = teams::Columns<kRuns, kRun>;
  static constexpr int kSize = kRuns * kRun;

  static bool suits(Fit fit) { return kRun > 1 ? fit == kSuited : fit <= kSuited; }
};

struct Float32 : Format<Fit::Float32, float, Words, Words, 2, 4> {};
struct SixteenBits : Format<Fit::SixteenBits, float, HalfWords, Words, 1, 8> {};
struct Floats : Format<Fit::Floats, float, Elements<float>, Elements<float>, 2, 1> {};
struct Doubles : Format<Fit::Doubles, double, Elements<double>, Elements<double>, 1, 1> {};

}  // namespace teams
}  // namespace jf
