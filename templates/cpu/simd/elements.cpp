#include "cpu/simd/elements.h"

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

void write_float(char* data, DType dtype, i64 at, double value) {
  floats(data, dtype).store(at, value);
}

}  // namespace jf
