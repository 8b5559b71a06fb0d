// Reads and writes floats whose dtype only the call knows.
#pragma once

#include "cuda/products/pairs.cuh"

namespace jf::tiles {

template <class Real>
JF_DEVICE Real read_float(const char* data, DType dtype, i64 position) {
  if (dtype == DType::Float32) return reinterpret_cast<const float*>(data)[position];
  if (dtype == DType::Bfloat16) return reinterpret_cast<const BFloat16*>(data)[position];
  if (dtype == DType::Float16) return reinterpret_cast<const Half*>(data)[position];
  return Real(reinterpret_cast<const double*>(data)[position]);
}

template <class Real, class... Ts>
JF_DEVICE Real read(const Array<Ts...>& tensor, i64 position) {
  return tensor.visit([&](auto* data) JF_LAMBDA { return Real(data[position]); });
}

template <class Real>
JF_DEVICE void write_float(char* data, DType dtype, i64 position, Real value) {
  if (dtype == DType::Float32) {
    reinterpret_cast<float*>(data)[position] = float(value);
  } else if (dtype == DType::Bfloat16) {
    reinterpret_cast<BFloat16*>(data)[position] = BFloat16(float(value));
  } else if (dtype == DType::Float16) {
    reinterpret_cast<Half*>(data)[position] = Half(float(value));
  } else {
    reinterpret_cast<double*>(data)[position] = value;
  }
}

// A tensor by two of its indices. Any element may be read: outside the tensor, there are zeros.
struct Matrix {
  char* data;
  DType dtype;
  i64 size;
  u64 origin, down, along;  // the position of (0, 0), and the strides. All three may wrap

  JF_DEVICE u64 position(i64 row, i64 column) const {
    return origin + u64(row) * down + u64(column) * along;
  }
};

template <class... Ts>
JF_DEVICE Matrix matrix(const Array<Ts...>& tensor, u64 origin, u64 down, u64 along) {
  return {tensor.data, tensor.dtype, tensor.extent, origin, down, along};
}

// Neighbours in a row: as many as make 16 bytes of a format's elements.
template <class Format>
using Run = teams::Row<typename Format::Real, Format::kRun>;

// Writes rows of a tensor, which has their columns side by side.
template <class Format>
struct Lines {
  char* data;
  DType dtype;
  u64 origin, down;

  JF_DEVICE void put(i64 row, int column, const Run<Format>& run, int count) const {
    using Element = typename Format::Element;
    const i64 position = origin + u64(row) * down + column;
    char* const at = data + position * i64(sizeof(Element));
    if (dtype == dtype_of<Element>() && count == Format::kRun && uintptr_t(at) % 16 == 0)
      return platform::store_vector(at, Format::packed(run));
    JF_ROLLED for (int own = 0; own < count; ++own) {
      auto value = run[0];
      JF_EACH(k, Format::kRun)
      value = k == own ? run[k] : value;  // an index would cost the registers
      write_float(data, dtype, position + own, value);
    }
  }
};

template <class Format, class... Ts>
JF_DEVICE Lines<Format> lines(const Array<Ts...>& tensor, u64 start) {
  return {tensor.data, tensor.dtype, start, 0};
}

// Scratch with a row for each query of a tile. Only a query's own warp touches it.
template <class Format>
struct Sheet {
  typename Format::Total* data;
  i64 first;
  int width;

  JF_DEVICE typename Format::Total& at(i64 row, i64 column) const {
    return data[(row - first) * width + column];
  }

  // Adds to it.
  JF_DEVICE void put(i64 row, int column, const Run<Format>& run, int count) const {
    JF_EACH(k, Format::kRun) if (k < count) at(row, column + k) += run[k];
  }
};

}  // namespace jf::tiles
