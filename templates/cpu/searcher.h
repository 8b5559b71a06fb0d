// search() on a table that stays the same for many keys.
#pragma once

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
    typedef long long Longs __attribute__((vector_size(32), may_alias));
    typedef int Words __attribute__((vector_size(32)));
    typedef char Bytes __attribute__((vector_size(32)));
    const Longs wanted = Longs{} + i64(min<u64>(key, INT64_MAX));
    const Longs* sixteen = reinterpret_cast<const Longs*>(entries);
    i64 count = 0;
    for (i64 first = 1; first < size; first += 16, sixteen += 4) {
      // Packing leaves two bytes for each entry that is above the key.
      const auto a = __builtin_ia32_packssdw256(Words(sixteen[0] > wanted), Words(sixteen[1] > wanted));
      const auto b = __builtin_ia32_packssdw256(Words(sixteen[2] > wanted), Words(sixteen[3] > wanted));
      const unsigned above = __builtin_ia32_pmovmskb256(Bytes(__builtin_ia32_packsswb256(a, b)));
      count += 16 - __builtin_popcount(above) / 2;
    }
    return min(count, size - 1);
  }

  [[JF_AVX512]] i64 find(Avx512, u64 key) const {
    if (size - 1 > kShort) return find_in_long(key);
    typedef long long Longs __attribute__((vector_size(64), may_alias));
    constexpr int kAtMost = 2;
    const Longs wanted = Longs{} + i64(key);
    const Longs* sixteen = reinterpret_cast<const Longs*>(entries);
    i64 count = 0;
    for (i64 first = 1; first < size; first += 16, sixteen += 2) {
      const auto a = __builtin_ia32_ucmpq512_mask(sixteen[0], wanted, kAtMost, 0xff);
      const auto b = __builtin_ia32_ucmpq512_mask(sixteen[1], wanted, kAtMost, 0xff);
      count += __builtin_popcount(__builtin_ia32_kunpckhi(a, b));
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
