// A number as the bytes of an element.
#include <math.h>

#include "binding/messages.h"

namespace jf {
namespace {

template <class T>
Fill repeated(T value, int every = sizeof(T)) {
  Fill fill{};
  for (int at = 0; at < 16; at += every) memcpy(fill.bytes + at, &value, sizeof(T));
  return fill;
}

}  // namespace

Fill Call::fill_of(DType dtype, Number number) const {
  const double value = number.value;
  const int bytes = bytes_of(dtype);
  switch (real_part(dtype)) {
    case DType::Bool:
      return repeated(value != 0);
    case DType::Float16:
      return repeated(Half(float(value)), bytes);
    case DType::Bfloat16:
      return repeated(BFloat16(float(value)), bytes);
    case DType::Float32:
      return repeated(float(value), bytes);
    case DType::Float64:
      return repeated(value, bytes);
    default:
      break;
  }
  const bool is_signed = dtype >= DType::Int8 && dtype <= DType::Int64;
  const double whole = trunc(value), end = ldexp(1, 8 * bytes - is_signed);
  const bool is_integer = dtype <= DType::Uint64;  // the rest are 8-bit floats
  if (number.whole.present && dtype == DType::Int64) return repeated(number.whole.value);
  if (number.whole.present && dtype == DType::Uint64 && value >= 0) {
    return repeated(number.whole.value);
  }
  if (is_integer ? !(whole >= (is_signed ? -end : 0) && whole < end) : value != 0) {
    refuse("cannot pad %s data with %g", name_of(dtype), isnan(value) ? fabs(value) : value);
  }
  const u64 bits = whole < 0 ? u64(i64(whole)) : u64(whole);
  if (bytes == 1) return repeated(uint8_t(bits));
  if (bytes == 2) return repeated(uint16_t(bits));
  return bytes == 4 ? repeated(uint32_t(bits)) : repeated(bits);
}

}  // namespace jf
