#include "cpu/simd/elements.h"

#include "cpu/isa.h"

namespace jf {
namespace {

Array<float, double, Half, BFloat16> floats(const char* data, DType dtype) {
  Tensor tensor = {};
  tensor.data = const_cast<char*>(data);
  tensor.dtype = dtype;
  return tensor;
}

}  // namespace

double read_float(const char* data, DType dtype, i64 at) { return floats(data, dtype)[at]; }

template <class T>
void read_entries(const char* data, DType dtype, i64 extent, u64 first, i64 count, T* entries) {
  using Source =
      std::conditional_t<std::is_integral_v<T>, IndexArray, decltype(floats(data, dtype))>;
  const Source source = Tensor{const_cast<char*>(data), nullptr, extent, 1, 1, -1, 1, dtype, true};
  source.visit([=](const auto* all) {
    if (lies_within(first, count, extent)) {
      return with_isa([=](auto) {
        for (i64 k = 0; k < count; ++k) entries[k] = T(all[first + k]);
      });
    }
    for (i64 k = 0; k < count; ++k) entries[k] = first + k < u64(extent) ? T(all[first + k]) : 0;
  });
}

template void read_entries(const char*, DType, i64, u64, i64, i64*);
template void read_entries(const char*, DType, i64, u64, i64, float*);
template void read_entries(const char*, DType, i64, u64, i64, double*);

void write_float(char* data, DType dtype, i64 at, double value) {
  floats(data, dtype).store(at, value);
}

}  // namespace jf
