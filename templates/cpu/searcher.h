// search() on a table that stays the same for many keys.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/isa.h"
#include "include/tensor.h"

namespace jf {

// A short table is compared whole, in vectors. A long one is halved, without branches.
struct Searcher {
  static constexpr int kShort = 32;

  // Entries from the second on, since the first is 0, and then the largest int64.
  alignas(64) i64 entries[kShort];
  i64 size;
  Array<uint8_t, int8_t, int16_t, uint16_t, uint32_t, int32_t, int64_t> table;

  Searcher() = default;

  template <class... Ts>
  explicit Searcher(const Array<Ts...>& offsets) : size(offsets.rows) {
    table.data = offsets.data;
    table.rows = offsets.rows;
    table.dtype = offsets.dtype;
    for (i64 k = 0; k < kShort; ++k) entries[k] = k + 1 < size ? offsets[k + 1] : INT64_MAX;
  }

  i64 find(Portable, u64 key) const {
    if (size - 1 > kShort) return find_in_long(key);
    if (size <= 1) return size - 1;
    const i64 last = last_at_most(entries, 0, size - 2, key);
    return last + (u64(entries[last]) <= key);
  }

#ifdef __x86_64__
  [[JF_AVX2]] i64 find(Avx2, u64 key) const {
    if (size - 1 > kShort) return find_in_long(key);
    const __m256i wanted = _mm256_set1_epi64x(min<u64>(key, INT64_MAX));
    const __m256i* sixteen = reinterpret_cast<const __m256i*>(entries);
    i64 count = 0;
    for (i64 first = 1; first < size; first += 16, sixteen += 4) {
      __m256i above[4];
      for (int k = 0; k < 4; ++k) above[k] = _mm256_cmpgt_epi64(sixteen[k], wanted);
      // Packing leaves two bytes for each entry that is above the key.
      const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(above[0], above[1]),
                                                _mm256_packs_epi32(above[2], above[3]));
      count += 16 - __builtin_popcount(_mm256_movemask_epi8(packed)) / 2;
    }
    return min(count, size - 1);
  }

  [[JF_AVX512]] i64 find(Avx512, u64 key) const {
    if (size - 1 > kShort) return find_in_long(key);
    const __m512i wanted = _mm512_set1_epi64(key);
    const __m512i* sixteen = reinterpret_cast<const __m512i*>(entries);
    i64 count = 0;
    for (i64 first = 1; first < size; first += 16, sixteen += 2) {
      count += __builtin_popcount(_mm512_kunpackb(_mm512_cmple_epu64_mask(sixteen[0], wanted),
                                                  _mm512_cmple_epu64_mask(sixteen[1], wanted)));
    }
    return min(count, size - 1);
  }
#endif

 private:
  i64 find_in_long(u64 key) const {
    const SearchOffsets search{size, key};
    if (table.dtype == DType::Int64) return search(reinterpret_cast<const int64_t*>(table.data));
    if (table.dtype == DType::Int32) return search(reinterpret_cast<const int32_t*>(table.data));
    return find_in_narrow(key);
  }

  [[gnu::noinline]] i64 find_in_narrow(u64 key) const { return search(table, key); }
};

}  // namespace jf
