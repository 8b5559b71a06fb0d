#include "cpu/segment_sum.h"

#include "cpu/reduce.h"

namespace jf {
namespace {

// A column is kLanes values of a row, or what is left of it.
template <class T, int kLanes>
struct RowReducer {
  struct Sums {
    DataSum<T> lanes[kLanes];

    JF_INLINE void merge(const Sums& other) {
      for (int k = 0; k < kLanes; ++k) lanes[k].merge(other.lanes[k]);
    }
  };

  T* target;
  const T* source;
  const i64* froms;
  i64 width;
  int overflow;

  JF_INLINE bool add(Failure&, Sums& sums, i64 segment, i64 column, i64 first, i64 last) const {
    const T* from = source + (froms[segment] + first) * width + column * kLanes;
    if constexpr (kLanes == 1) {
      add_values(sums.lanes[0], from, last - first);
    } else if (const i64 lanes = width - column * kLanes; lanes >= kLanes) {
      for (; first < last; ++first, from += width) {
        for (int k = 0; k < kLanes; ++k) sums.lanes[k].add(from[k]);
      }
    } else {
      for (; first < last; ++first, from += width) {
        for (int k = 0; k < lanes; ++k) sums.lanes[k].add(from[k]);
      }
    }
    return true;
  }

  // At most one chunk, so halves of integers cannot overflow 64 bits; those sums are vectorized.
  JF_INLINE static void add_values(DataSum<T>& total, const T* from, i64 count) {
    if constexpr (std::is_integral_v<T>) {
      i64 low = 0, high = 0;
      for (i64 k = 0; k < count; ++k) {
        low += sizeof(T) == 8 ? i64(uint32_t(from[k])) : from[k];
        if constexpr (sizeof(T) == 8) high += from[k] >> 32;
      }
      total.sum += low + __int128(high) * (i64{1} << 32);
    } else {
      i64 k = 0;
      if (count >= 32) {
        Accumulator<T> lanes[16] = {};
        for (; k + 16 <= count; k += 16) {
          for (int lane = 0; lane < 16; ++lane) lanes[lane] += from[k + lane];
        }
        for (const auto lane : lanes) total.add(lane);
      }
      for (; k < count; ++k) total.add(from[k]);
    }
  }

  JF_INLINE bool finish(Failure& failure, const Sums& sums, i64 segment, i64 column) const {
    T* const to = target + segment * width + column * kLanes;
    bool fits = true;
    for (i64 k = 0; k < min<i64>(kLanes, width - column * kLanes); ++k) fits &= store_sum(to[k], sums.lanes[k]);
    return fits || Lane<>{failure}.fail(overflow, segment);
  }
};

}  // namespace

void sum_segments(Device& device, const Ragged& ragged, const i64* froms, const Move& move, int overflow) {
  const i64 width = move.source.width;
  if (move.target.numel() == 0) return;
  const RaggedWork work{ragged, move.source.row_bytes(), 48 + move.source.row_bytes()};
  among_numbers(move.source).choose([&](auto number) {
    using T = decltype(number);
    const auto run = [&](auto lanes) {
      const RowReducer<T, lanes> reducer{move.target.as<T>(), move.source.as<T>(), froms, width, overflow};
      Reduction(device, reducer, work, ceil_div(width, lanes)).run();
    };
    width == 1 ? run(std::integral_constant<int, 1>{}) : run(std::integral_constant<int, std::is_integral_v<T> ? 2 : 16>{});
  });
}

}  // namespace jf
