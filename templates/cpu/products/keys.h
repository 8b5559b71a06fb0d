// Which pairs of a query and a key are live: within the query's range, and not left out by an `if`.
#pragma once

#include "cpu/products/multiplier.h"
#include "cpu/simd/worker.h"

namespace jf::products {

constexpr int kMostQueries = 192;  // in a tile

// A function whose type is hidden, so that its caller is compiled once.
template <class Result, class... Arguments>
class Callback {
 public:
  Callback() = default;
  template <class Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* f, Arguments... arguments) -> Result {
          return (*static_cast<const Function*>(f))(arguments...);
        }) {}

  explicit operator bool() const { return call_; }
  Result operator()(Arguments... arguments) const { return call_(function_, arguments...); }

 private:
  const void* function_ = nullptr;
  Result (*call_)(const void*, Arguments...) = nullptr;
};

// Generated code names a lambda by passing it through this.
template <class Function>
JF_INLINE Function named(Function function) {
  return function;
}

// In how many of some pairs a condition holds, as far as the intervals of their indices tell.
enum class Holds { Never, Sometimes, Always };

JF_INLINE Holds verdict(bool must, bool may) {
  return must ? Holds::Always : may ? Holds::Sometimes : Holds::Never;
}

JF_INLINE u64 lowest_bits(i64 count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

// Calls `use(first, last)` for each run of set bits. Bit 0 stands for `origin`.
template <class Use>
JF_INLINE void for_runs(u64 bits, i64 origin, Use use) {
  while (bits) {
    const u64 rest = bits & (bits + (bits & -bits));
    use(origin + __builtin_ctzll(bits), origin + bit_width(bits ^ rest));
    bits = rest;
  }
}

// Of the keys in `bits`, those for which a condition holds. `among(least, most)` judges an interval
// of keys, and `at(key)` a single one. The edge of a mask moves little from one query to the next,
// so the intervals lie between the edges of the answer `before`. One that stays open is halved.
template <class Among, class At>
JF_INLINE u64 narrowed(u64 bits, u64 before, i64 origin, Among among, At at) {
  const u64 edges = (before ^ before << 1) & ~u64{1};
  u64 found = 0, starts = edges | edges << 1;
  while (bits) {
    const int first = __builtin_ctzll(bits);
    const u64 later = starts & ~u64{1} << first;
    u64 own = bits & ((later & -later) - 1);
    const int last = bit_width(own) - 1;
    const Holds holds = last - first < 3 ? Holds::Sometimes : among(origin + first, origin + last);
    if (holds == Holds::Sometimes && last - first >= 8) {
      starts |= u64{1} << (first + last + 1) / 2;
      continue;
    }
    bits ^= own;
    if (holds == Holds::Always) found |= own;
    for (; holds == Holds::Sometimes && own; own &= own - 1) {
      const int key = __builtin_ctzll(own);
      found |= u64(at(origin + key)) << key;
    }
  }
  return found;
}

struct Range {
  i64 start, stop;
};

// Up to kSide neighbouring keys, of which the first and the last are live for some query.
struct KeyBlock {
  i64 first, last;
  i64 top, bottom;   // the queries outside this range have no live pair here
  i64 number;        // among the blocks of its tile
  u64 keys;          // those that are live for some query
  bool is_full;      // all pairs of the two ranges are live
  const u64* masks;  // for the queries from `top` on
  const u64* bands;  // for each kBand of those together
  i64 next;          // the first key of the next block, or after the last block that of the first

  int count() const { return int(last - first); }
  int rows() const { return int(bottom - top); }
  JF_INLINE u64 live(i64 query) const { return masks[query - top]; }

  // The shortest part of a range of queries that has all their live pairs with some keys.
  Range queries_with(u64 some, i64 start, i64 stop) const {
    while (start < stop && !(live(start) & some)) ++start;
    while (start < stop && !(live(stop - 1) & some)) --stop;
    return {start, stop};
  }

  // Calls `use(query)` for each that has a live pair.
  template <class Use>
  JF_INLINE void for_queries(Use use) const {
    for (i64 query = top; query < bottom; ++query) {
      if (live(query)) use(query);
    }
  }

  // Calls `use(query, rows, first, last)` for each band that has live keys, all in that range.
  template <class Use>
  JF_INLINE void for_bands(Use use) const {
    const u64* live = bands;
    for (i64 query = top; query < bottom; query += kBand, ++live) {
      const int rows = int(min<i64>(bottom - query, kBand));
      if (*live) use(query, rows, __builtin_ctzll(*live), bit_width(*live));
    }
  }

  // Calls `use(query, from, to)` around the live keys of its band, from the start of a vector on.
  template <class Use>
  JF_INLINE void for_spans(int lanes, Use use) const {
    for_bands([&](i64 band, int rows, int start, int stop) JF_ALWAYS_INLINE {
      const i64 from = first + (start & -lanes), to = first + stop;
      if (from >= to) __builtin_unreachable();
      for (i64 query = band; query < band + rows; ++query) use(query, from, to);
    });
  }
};

// The blocks that have live pairs, for one tile of queries. Its memory is three slots of a worker.
class Keys {
 public:
  using RangeOf = Callback<Range, i64>;
  using JudgeBlock = Callback<Holds, i64, i64, i64, i64>;  // the least and most query, and key
  using NarrowRow = Callback<u64, i64, u64, u64, i64>;     // a query, and as for `narrowed`

  Keys(Worker& worker, int slot, i64 first, i64 last, bool is_needed, RangeOf range,
       JudgeBlock judge = {}, NarrowRow narrow = {});

  i64 count() const { return count_; }
  JF_INLINE bool has_any(i64 query) const { return has_any_[query]; }

  template <class Use>
  JF_INLINE void for_blocks(Use use) const {
    for (i64 number = 0; number < count_; ++number) use(blocks_[number]);
  }

 private:
  void keep(Worker& worker, int slot, i64 origin, i64 first, i64 last, u64* live);

  KeyBlock* blocks_ = nullptr;
  i64 count_ = 0, masks_ = 0;
  Table<bool> has_any_;
};

}  // namespace jf::products
