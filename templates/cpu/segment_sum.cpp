#include "cpu/segment_sum.h"

#include "cpu/reduce.h"

namespace jf {
namespace {

// A column is kLanes values of a row, or what is left of it.
template <class T, int kLanes>
struct RowReducer {
  static constexpr bool kVectorizes = sizeof(T) >= 4;

  struct Sums {
    DataSum<T> lanes[kLanes];

    JF_INLINE void merge(const Sums& other) {
      for (int k = 0; k < kLanes; ++k) lanes[k].merge(other.lanes[k]);
    }
  };

  T* target;
  const T *source, *source_end;
  const i64* froms;
  i64 width;
  int overflow;

  JF_INLINE bool add(Failure&, Sums& sums, i64 segment, i64 column, i64 first, i64 last) const {
    const T* from = source + (froms[segment] + first) * width + column * kLanes;
    if constexpr (kLanes == 1) {
      add_values(sums.lanes[0], from, last - first);
    } else if (const i64 lanes = width - column * kLanes; lanes >= kLanes) {
      add_rows(sums, from, last - first, std::integral_constant<int, kLanes>{});
    } else {
      add_rows(sums, from, last - first, lanes);
    }
    return true;
  }

  // Floats are summed in their own precision, but only so many at a time that little is lost.
  template <class Count>
  JF_INLINE void add_rows(Sums& sums, const T* from, i64 rows, Count lanes) const {
    using Partial = std::conditional_t<std::is_integral_v<T>, DataSum<T>, SumOf<Accumulator<T>>>;
    for (constexpr i64 kAtATime = 256; rows > 0; rows -= kAtATime) {
      Partial partials[kLanes];
      for (i64 row = 0; row < min(rows, kAtATime); ++row, from += width) {
        for (int k = 0; k < lanes; ++k) partials[k].add(from[k]);
      }
      for (int k = 0; k < kLanes; ++k) sums.lanes[k].merge({partials[k].sum});
    }
  }

  // A short run is read as kShort values whatever its length, and those past its end count as 0. So
  // no branch depends on the length.
  JF_INLINE void add_values(DataSum<T>& total, const T* from, i64 count) const {
    constexpr int kShort = 32;
    if constexpr (std::is_same_v<T, float>) {
      if (count <= kShort && source_end - from >= kShort) {
        typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
        typedef int Masks __attribute__((vector_size(32)));
        Floats sums = {};
        for (int k = 0; k < kShort; k += 8) {
          const Masks kept = Masks{0, 1, 2, 3, 4, 5, 6, 7} < int(count) - k;
          sums += Floats(Masks(*reinterpret_cast<const Floats*>(from + k)) & kept);
        }
        return total.add((sums[0] + sums[4] + (sums[2] + sums[6])) +
                         (sums[1] + sums[5] + (sums[3] + sums[7])));
      }
    }
    add_all(total, from, count);
  }

  // At most one chunk, so halves of integers cannot overflow 64 bits. These loops are vectorized.
  JF_INLINE static void add_all(DataSum<T>& total, const T* from, i64 count) {
    if constexpr (std::is_integral_v<T>) {
      // AVX2 has no signed 64-bit shift, so the high halves are summed with 2^31 added to each.
      u64 wrapped = 0;
      i64 high = sizeof(T) == 8 ? -count * (i64{1} << 31) : 0;
#pragma GCC unroll 4
      for (i64 k = 0; k < count; ++k) {
        wrapped += from[k];
        if constexpr (sizeof(T) == 8) high += (u64(from[k]) ^ u64{1} << 63) >> 32;
      }
      total.sum += i64(wrapped - (u64(high) << 32)) + __int128(high) * (i64{1} << 32);
    } else {
      typedef Accumulator<T> Lanes __attribute__((vector_size(32)));
      constexpr int kWidth = 32 / sizeof(Accumulator<T>);
      i64 k = 0;
      if (count >= 2 * kWidth) {
        Lanes sums[2] = {};
        for (; k + 2 * kWidth <= count; k += 2 * kWidth) {
          Accumulator<T> wide[2 * kWidth];
          Lanes terms[2];
          for (int lane = 0; lane < 2 * kWidth; ++lane) wide[lane] = from[k + lane];
          memcpy(terms, wide, sizeof(terms));
          sums[0] += terms[0], sums[1] += terms[1];
        }
        Lanes all = sums[0] + sums[1];
        for (int half = kWidth / 2; half; half /= 2) {
          for (int lane = 0; lane < half; ++lane) all[lane] += all[lane + half];
        }
        total.add(all[0]);
      }
      for (; k < count; ++k) total.add(from[k]);
    }
  }

  JF_INLINE bool finish(Failure& failure, const Sums& sums, i64 segment, i64 column) const {
    T* const to = target + segment * width + column * kLanes;
    bool fits = true;
    for (i64 k = 0; k < min<i64>(kLanes, width - column * kLanes); ++k)
      fits &= store_sum(to[k], sums.lanes[k]);
    return fits || Context<>{failure}.fail(overflow, segment);
  }
};

}  // namespace

void sum_segments(Device& device, const Ragged& ragged, const i64* froms, const Move& move,
                  int overflow) {
  const i64 width = move.source.width;
  if (move.target.numel() == 0) return;
  const RaggedWork work{ragged, move.source.row_bytes(), 48 + move.source.row_bytes()};
  among_numbers(move.source).choose([&](auto number) {
    using T = decltype(number);
    const auto run = [&](auto lanes) {
      const RowReducer<T, lanes> reducer{move.target.as<T>(),
                                         move.source.as<T>(),
                                         move.source.as<T>() + move.source.numel(),
                                         froms,
                                         width,
                                         overflow};
      Reduction(device, reducer, work, ceil_div(width, lanes)).run();
    };
    width == 1 ? run(std::integral_constant<int, 1>{})
               : run(std::integral_constant<int, std::is_integral_v<T> ? 2 : 16>{});
  });
}

}  // namespace jf
