#include "cpu/integer_tile.h"

#include "cpu/isa.h"

namespace jf {
namespace {

using Integers = Array<uint8_t, int8_t, int16_t, uint16_t, uint32_t, int32_t, int64_t>;

bool is_narrow(i64 value) { return value == int32_t(value); }
bool is_narrow(const Column& a) { return is_narrow(a.low) && is_narrow(a.high); }
u64 excess(i64 value) { return (u64(value) - u64(i64{INT32_MIN})) >> 32; }
bool counts(const Column& a) { return !a.data && !a.is_constant(); }

Integers integers(const char* data, i64 rows, DType dtype) {
  return Tensor{const_cast<char*>(data), nullptr, rows, 1, 1, -1, 1, dtype, true};
}

typedef int32_t Eight __attribute__((vector_size(32)));

template <int... kLanes>
JF_INLINE void shuffle(Eight& result, const Eight& a, const Eight& b) {
  typedef float Floats __attribute__((vector_size(32)));  // x86 picks from two of those at once
#ifdef __clang__
  result = Eight(__builtin_shufflevector(Floats(a), Floats(b), kLanes...));
#else
  result = Eight(__builtin_shuffle(Floats(a), Floats(b), Eight{kLanes...}));
#endif
}

// It has no data if a value does not fit. The next tile's values arrive while this one is worked on.
template <class Target>
JF_INLINE Column narrowed(Target, const i64* from, int size, int32_t* __restrict to) {
  typedef int32_t Word __attribute__((may_alias));
  constexpr int kLow = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
  const Word* const words = reinterpret_cast<const Word*>(from);
  const auto prefetch = [next = uintptr_t(from + size)](i64 k) {
    __builtin_prefetch(reinterpret_cast<const void*>(next + k * sizeof(i64)), 0, 2);
  };
  int32_t low = INT32_MAX, high = INT32_MIN, lost = 0;
  i64 first = 0;
  if constexpr (Target::kBytes == 32) {  // the compiler's own shuffles cross the vectors' halves
    Eight lows = Eight{} + low, highs = Eight{} + high, losses = {}, own, upper;
    for (; first + 8 <= size; first += 8) {
      prefetch(first);
      Eight pair[2];  // a reference into memory would have to be aligned
      memcpy(pair, from + first, sizeof(Eight)), memcpy(pair + 1, from + first + 4, sizeof(Eight));
      shuffle<0, 2, 8, 10, 4, 6, 12, 14>(own, pair[0], pair[1]);
      shuffle<1, 3, 9, 11, 5, 7, 13, 15>(upper, pair[0], pair[1]);
      losses |= upper ^ (own >> 31);
      lows = own < lows ? own : lows, highs = own > highs ? own : highs;
      shuffle<0, 1, 4, 5, 2, 3, 6, 7>(own, own, own);
      memcpy(to + first, &own, sizeof(own));
    }
    for (int k = 0; k < 8; ++k) {
      lost |= losses[k], low = jf::min(low, lows[k]), high = jf::max(high, highs[k]);
    }
  }
  for (i64 k = first; k < size; ++k) {
    const int32_t one = to[k] = words[2 * k + kLow];
    lost |= words[2 * k + 1 - kLow] ^ (one >> 31);
    low = jf::min(low, one), high = jf::max(high, one);
  }
  for (i64 k = first; k < size; k += 8) prefetch(k);
  return lost ? Column{} : Column{to, low, high};
}

}  // namespace

// With none left, the tile does not pass. No loop runs after that.
int32_t* IntegerTile::take() {
  passed_ &= taken_ < kColumns;
  return columns_[jf::min(taken_++, kColumns - 1)];
}

template <class Value>
Column IntegerTile::make(Value value) {
  int32_t* const made = take();
  if (!passed_) return {};
  return with_isa([=, size = size_](auto) {
    int32_t* __restrict const to = made;
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (int k = 0; k < size; ++k) {
      const int32_t one = to[k] = value(k);
      low = jf::min(low, one), high = jf::max(high, one);
    }
    return Column{made, low, high};
  });
}

template <class Combine>
Column IntegerTile::combined(const Column& a, const Column& b, Combine combine) {
  const int32_t *const x = data(a), *const y = data(b);
  return make([=](int k) { return combine(x[k], y[k]); });
}

const int32_t* IntegerTile::data(const Column& a) {
  if (a.data) return a.data;
  passed_ &= is_narrow(a);
  return make(
             [first = int32_t(a.low), mask = -int(counts(a))](int k) { return first + (k & mask); })
      .data;
}

Column IntegerTile::segments() {
  if (numbers_.data) return numbers_;
  const Column within = make([numbers = segments_.numbers](int k) { return numbers[k]; });
  return numbers_ = add(within, of(segments_.first));
}

Column IntegerTile::positions() {
  if (positions_.data) return positions_;
  const uint16_t* const numbers = segments_.numbers;
  const i64 *const starts = segments_.starts, first = first_;
  if (!is_narrow(first + size_ - starts[numbers[0]])) return give_up();
  return positions_ = make([=](int k) { return int32_t(first + k - starts[numbers[k]]); });
}

Column IntegerTile::load(const char* elements, i64 extent, DType dtype, const Column& at) {
  if (extent == 0) return give_up();
  const bool in_order = counts(at) && at.low >= 0 && at.high < extent;
  if (in_order && dtype == DType::Int32) {
    return make(
        [from = reinterpret_cast<const int32_t*>(elements) + at.low](int k) { return from[k]; });
  }
  if (in_order && dtype == DType::Int64) {
    const i64* const from = reinterpret_cast<const i64*>(elements) + at.low;
    int32_t* const made = take();
    if (!passed_) return {};
    const Column column =
        with_isa([=, size = size_](auto isa) { return narrowed(isa, from, size, made); });
    return column.data ? column : give_up();
  }
  const Column clamped = max(min(at, of(extent - 1)), of(0));
  const int32_t* const places = data(clamped);
  int32_t* const found = take();
  if (!passed_) return {};
  const Integers table = integers(elements, extent, dtype == DType::Bool ? DType::Uint8 : dtype);
  table.visit([&, size = size_](const auto* entries) {
    u64 seen = 0;
    if (clamped.high - clamped.low < size) {
      for (i64 place = clamped.low; place <= clamped.high; ++place) seen |= excess(entries[place]);
    } else {
      for (int k = 0; k < size; ++k) seen |= excess(entries[places[k]]);
    }
    passed_ &= seen == 0;
#pragma GCC unroll 8
    for (int k = 0; k < size; ++k) found[k] = int32_t(entries[places[k]]);
  });
  return make(
      [=, most = dtype == DType::Bool ? 1 : INT32_MAX](int k) { return jf::min(found[k], most); });
}

// A short table is compared whole, eight entries in each pass.
Column IntegerTile::search(const char* entries, i64 rows, DType dtype, const Column& keys) {
  constexpr int kShort = 65, kAtOnce = 8;
  if (rows == 0 || keys.low < 0) return give_up();
  const Integers table = integers(entries, rows, dtype);
  const int32_t* const wanted = data(keys);
  int32_t* const found = take();
  if (!passed_ || !is_narrow(rows)) return give_up();
  if (rows > kShort) {
    table.visit([&, size = size_](const auto* all) {
      memset(found, 0, size * sizeof(int32_t));
      for (int32_t left = int32_t(rows), half; left > 1; left -= half) {
        half = left / 2;
        for (int k = 0; k < size; ++k) found[k] += half & -(i64(all[found[k] + half]) <= wanted[k]);
      }
    });
  } else {
    int32_t before[kShort + kAtOnce];  // one less than each entry, so that the largest is no key's
    table.visit([&](const auto* all) {
      for (int at = 1; at < rows; ++at)
        before[at - 1] = int32_t(jf::min<i64>(i64(all[at]) - 1, INT32_MAX));
      for (int at = 0; at < kAtOnce; ++at) before[rows - 1 + at] = INT32_MAX;
    });
    with_isa([=, &before, size = size_](auto) {
      int32_t* __restrict const to = found;
      for (int first = 0; first == 0 || first + 1 < rows; first += kAtOnce) {
        int32_t some[kAtOnce];
        memcpy(some, before + first, sizeof(some));
        for (int k = 0; k < size; ++k) {
          int32_t passed = first ? to[k] : 0;
          for (const int32_t entry : some) passed += wanted[k] > entry;
          to[k] = passed;
        }
      }
    });
  }
  return {found, jf::search(table, keys.low), jf::search(table, keys.high)};
}

Column IntegerTile::add(const Column& a, const Column& b) {
  if (!is_narrow(a) || !is_narrow(b)) return give_up();
  const Column range{nullptr, a.low + b.low, a.high + b.high};
  if (!is_narrow(range)) return give_up();
  if (range.is_constant() || (counts(a) && b.is_constant()) || (a.is_constant() && counts(b)))
    return range;
  return combined(a, b, [](int32_t x, int32_t y) { return x + y; });
}

Column IntegerTile::sub(const Column& a, const Column& b) {
  if (!is_narrow(a) || !is_narrow(b)) return give_up();
  const Column range{nullptr, a.low - b.high, a.high - b.low};
  if (!is_narrow(range)) return give_up();
  if (range.is_constant() || (counts(a) && b.is_constant())) return range;
  return combined(a, b, [](int32_t x, int32_t y) { return x - y; });
}

Column IntegerTile::mul(const Column& a, const Column& b) {
  if (!is_narrow(a) || !is_narrow(b)) return give_up();
  if (!is_narrow(jf::max(-a.low, a.high) * jf::max(-b.low, b.high))) return give_up();
  if (a.is_constant() && b.is_constant()) return of(a.low * b.low);
  return combined(a, b, [](int32_t x, int32_t y) { return x * y; });
}

// (x + 0.5) / y is further from an integer than a double's rounding can carry it.
Column IntegerTile::div(const Column& a, const Column& b) {
  if (a.low < 0 || b.low < 1) return give_up();
  if (a.low / b.high == a.high / b.low) return of(a.high / b.low);
  if (!b.is_constant())
    return combined(a, b, [](int32_t x, int32_t y) { return int32_t((x + 0.5) / y); });
  return make(
      [x = data(a), by = 1.0 / double(b.low)](int k) { return int32_t((x[k] + 0.5) * by); });
}

Column IntegerTile::mod(const Column& a, const Column& b, const Column& quotient) {
  if (quotient.high == 0) return a;
  const int32_t *const x = data(a), *const y = data(b), *const times = data(quotient);
  return make([=](int k) { return x[k] - times[k] * y[k]; });
}

Column IntegerTile::min(const Column& a, const Column& b) {
  if (a.high <= b.low || b.high <= a.low) return a.high <= b.low ? a : b;
  return combined(a, b, [](int32_t x, int32_t y) { return jf::min(x, y); });
}

Column IntegerTile::max(const Column& a, const Column& b) {
  if (a.high <= b.low || b.high <= a.low) return a.high <= b.low ? b : a;
  return combined(a, b, [](int32_t x, int32_t y) { return jf::max(x, y); });
}

Column IntegerTile::lt(const Column& a, const Column& b) {
  if (a.high < b.low || b.high <= a.low) return of(a.high < b.low);
  return combined(a, b, [](int32_t x, int32_t y) { return int32_t(x < y); });
}

Column IntegerTile::eq(const Column& a, const Column& b) {
  if (a.high < b.low || b.high < a.low) return of(false);
  if (a.is_constant() && b.is_constant()) return of(true);
  return combined(a, b, [](int32_t x, int32_t y) { return int32_t(x == y); });
}

Column IntegerTile::choose(const Column& test, const Column& a, const Column& b) {
  if (test.is_constant()) return test.low ? a : b;
  const int32_t *const x = data(a), *const y = data(b);
  return make([=, holds = data(test)](int k) { return y[k] ^ ((x[k] ^ y[k]) & -holds[k]); });
}

// An increment waits for the last one of the same count. So a few counts each get a pass of their
// own.
void IntegerTile::tally(const int32_t* values, i64* counts, i64 count) const {
  if (count > 8) {
    const i64 size = size_;
#pragma GCC unroll 4
    for (i64 k = 0; k < size; ++k) ++counts[values[k]];
    return;
  }
  with_isa([=, size = size_](auto) {
    for (int32_t number = 0; number < count; ++number) {
      int32_t found = 0;
      for (int k = 0; k < size; ++k) found += values[k] == number;
      counts[number] += found;
    }
  });
}

}  // namespace jf
