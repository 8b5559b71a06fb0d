// Runs a step on a tile of iterations at once, in 32-bit lanes, one operation after another.
//
// Each operation is a loop without branches that is compiled once, and gives the range of its
// results. So a check is one test for the tile, and most comparisons need no loop at all. If a
// value does not fit, or a check may fail, the tile does not pass: the step's scalar code then
// takes it. Until then every operation is safe on any input, since a load clamps its index.
#pragma once

#include "include/tensor.h"

namespace jf {

// A value for each iteration, from `low` to `high`. With no data it is the same for all, or it
// counts.
struct Column {
  const int32_t* data = nullptr;
  i64 low = 0, high = 0;

  bool is_constant() const { return low == high; }
};

// For elements that lie in segments: each one's segment, counted from `first`, and their starts.
struct TileSegments {
  i64 first;
  const uint16_t* numbers;
  const i64* starts;
};

class IntegerTile {
 public:
  static constexpr i64 kSize = 512;
  static const i64 kFewest;  // iterations that are worth a tile

  IntegerTile(i64 first, i64 size, const TileSegments& segments = {})
      : first_(first), size_(size), segments_(segments) {}

  bool passed() const { return passed_; }

  template <class T>
  Column of(T value) {
    if (std::is_same_v<T, u64> && i64(value) < 0) return give_up();
    return {nullptr, i64(value), i64(value)};
  }
  Column of(const Divider& divider) { return of(divider.divisor); }

  Column counter() const { return {nullptr, first_, first_ + size_ - 1}; }
  Column segments();
  Column positions();

  // For a value that is unsigned.
  Column natural(const Column& a) { return a.low < 0 ? give_up() : a; }

  template <class... Ts>
  Column load(const Array<Ts...>& array, const Column& at) {
    return load(array.data, array.extent, array.dtype, at);
  }

  template <class... Ts>
  Column search(const Array<Ts...>& table, const Column& keys) {
    return search(table.data, table.rows, table.dtype, keys);
  }

  template <class... Ts>
  void require_fit(const Array<Ts...>& array, const Column& a) {
    passed_ &= array.fits(a.low) && array.fits(a.high);
  }

  Column add(const Column& a, const Column& b);
  Column sub(const Column& a, const Column& b);
  Column mul(const Column& a, const Column& b);
  Column div(const Column& a, const Column& b);
  Column mod(const Column& a, const Column& b, const Column& quotient);
  Column min(const Column& a, const Column& b);
  Column max(const Column& a, const Column& b);
  Column lt(const Column& a, const Column& b);
  Column eq(const Column& a, const Column& b);
  Column negation(const Column& a) { return sub(of(1), a); }
  Column le(const Column& a, const Column& b) { return negation(lt(b, a)); }
  Column gt(const Column& a, const Column& b) { return lt(b, a); }
  Column ge(const Column& a, const Column& b) { return negation(lt(a, b)); }
  Column ne(const Column& a, const Column& b) { return negation(eq(a, b)); }
  Column below(const Column& a, const Column& b) { return min(ge(a, of(0)), lt(a, b)); }
  Column choose(const Column& test, const Column& a, const Column& b);

  // Its values, one after another.
  const int32_t* data(const Column& a);

  // Adds to each of the counts how many of the values are its number.
  void tally(const int32_t* values, i64* counts, i64 count) const;

 private:
  static constexpr int kColumns = 24;

  Column give_up() { return passed_ = false, Column{}; }
  Column load(const char* elements, i64 extent, DType dtype, const Column& at);
  Column search(const char* entries, i64 rows, DType dtype, const Column& keys);
  int32_t* take();
  template <class Value>
  Column make(Value value);
  template <class Combine>
  Column combined(const Column& a, const Column& b, Combine combine);

  const i64 first_, size_;
  const TileSegments segments_;
  Column numbers_, positions_;
  bool passed_ = true;
  int taken_ = 0;
  alignas(64) int32_t columns_[kColumns][kSize + 16];  // the gap keeps them in different cache sets
};

template <class Step, class = void>
constexpr bool kHasTiles = false;
template <class Step>
constexpr bool kHasTiles<Step, std::void_t<typename Step::Columns>> = true;

}  // namespace jf
