// segment_sort: the stable order of each segment's keys.
#pragma once

#include "include/ragged.h"

namespace jf {

struct SegmentSort {
  Tensor keys;
  Tensor starts;  // int32 or int64. If it is absent, all keys are one segment.
  i64 segments;
  bool descending;
  // A segment has so many slots in the outputs or, if this is -1, those of its own elements.
  i64 limit;
  // For each slot: which element comes there, and its place within its segment. Both are -1 where
  // none does. Either may be absent.
  Tensor order, positions;

  i64 slots() const { return limit < 0 ? keys.numel() : segments * limit; }
};

// Integers of the key's own width that compare as the keys do. Both zeros are equal, and so are all
// NaNs, which are the greatest.
template <class Bits>
JF_INLINE Bits float_key(Bits bits, Bits infinity) {
  const Bits magnitude = bits & Bits(~u64{0} >> (65 - 8 * sizeof(Bits)));
  return magnitude > infinity ? infinity + 1 : bits < 0 ? -magnitude : magnitude;
}

template <class T>
JF_INLINE i64 sort_key(T value) {
  return value;
}
JF_INLINE i64 sort_key(uint8_t value) { return value - 128; }
JF_INLINE i64 sort_key(Half value) { return float_key<int16_t>(value.bits, 0x7c00); }
JF_INLINE i64 sort_key(BFloat16 value) { return float_key<int16_t>(value.bits, 0x7f80); }
JF_INLINE i64 sort_key(float value) { return float_key(bit_cast<int32_t>(value), 0x7f800000); }
JF_INLINE i64 sort_key(double value) { return float_key(bit_cast<i64>(value), i64{0x7ff} << 52); }

}  // namespace jf
