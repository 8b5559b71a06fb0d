// Products without tensor cores, for float32 and float64, and for operands of mixed dtypes.
#pragma once

#include "cuda/products/panels.cuh"

namespace jf::tiles {

// One term at a time, so that a gap leaves its term out.
template <class Format, bool kQueryGaps, bool kKeyGaps, class Queries, class Keys>
JF_DEVICE auto dots_with_gaps(const Queries& queries, const Keys& keys, int width) {
  using Total = typename Format::Total;
  Pairs<Total> totals;
  JF_ROLLED for (int at = 0; at < width; ++at) {
    JF_EACH(k, kOwn) {
      const Total a = queries.own(warp_in_block() * kRows + row_of(k), at);
      const Total b = keys.own(key_of(k), at);
      if (!(kQueryGaps && is_gap(a)) && !(kKeyGaps && is_gap(b)))
        totals[k] = ::fma(a, b, totals[k]);
    }
  }
  Pairs<typename Format::Real> dots;
  JF_EACH(k, kOwn) dots[k] = totals[k];
  return dots;
}

// What a tile gives its sums of rows.
template <class Format>
struct Room {
  Sheet<Format> sheet;
  Square<typename Format::Real> weights;
  int rows;  // of this warp
};

template <Fit kSuited, class Number>
struct Plain {
  using Element = Number;
  using Real = Number;
  using Total = double;
  using Max = teams::Max;
  static constexpr bool kTensorCores = false;
  static constexpr int kRun = 16 / sizeof(Real), kColumnUnit = kRun;
  static constexpr Real kHeadroom = 0;

  static bool suits(Fit fit) { return fit <= kSuited; }

  JF_DEVICE static Real exp(Real x) { return ::exp(x); }
  JF_DEVICE static Real sigmoid(Real x) { return 1 / (1 + ::exp(-x)); }

  template <class Tensor>
  JF_DEVICE static Real read(const Tensor& tensor, i64 position) {
    return read_float<Real>(tensor.data, tensor.dtype, position);
  }

  JF_DEVICE static uint4 packed(const teams::Row<Real, kRun>& run) {
    uint4 bits;
    memcpy(static_cast<void*>(&bits), &run, sizeof(bits));
    return bits;
  }

  JF_DEVICE static void copy(void* to, const void* from, bool reads) {
    *static_cast<uint4*>(to) = reads ? __ldg(static_cast<const uint4*>(from)) : packed({});
  }
  JF_DEVICE static void wait_for_copies() {}

  template <class Weights>
  JF_DEVICE static Pairs<Real> pairs_of(const Weights& panel) {
    Pairs<Real> pairs;
    JF_EACH(k, kOwn) pairs[k] = panel.own(warp_in_block() * kRows + row_of(k), key_of(k));
    return pairs;
  }

  template <bool kQueryGaps, bool kKeyGaps, class Queries, class Keys>
  JF_DEVICE static Pairs<Real> dots(const Queries& queries, const Keys& keys, int width,
                                    const Live&) {
    if constexpr (kQueryGaps || kKeyGaps) {
      return dots_with_gaps<Plain, kQueryGaps, kKeyGaps>(queries, keys, width);
    } else if (sizeof(Real) == 4 && width > kLongRow) {
      return long_dots(queries.data, queries.stride, keys.data, keys.stride, keys.rows, width);
    } else {
      return dots_of(queries.data, queries.stride, keys.data, keys.stride, keys.rows, width);
    }
  }

  // A lane has every 32nd column. Each block's terms are added up before they join the doubles.
  template <int kColumns>
  class Sums {
   public:
    template <class Room>
    JF_DEVICE Sums(const Room& room, int count)
        : totals_(room.sheet.data + warp_in_block() * kRows * room.sheet.width),
          weights_(room.weights),
          rows_(room.rows),
          count_(count) {
      JF_ROLLED for (int row = 0; row < rows_; ++row) {
        JF_ROLLED for (int at = lane_index(); at < count; at += kWarp) total(row, at) = 0;
      }
    }

    template <bool kWeightGaps, bool kRowGaps, class Rows>
    JF_DEVICE void add(Pairs<Real> weights, const Live& live, const Rows& rows) {
      if (count_ == 0) return;
      if (!kWeightGaps) JF_EACH(k, kOwn) weights[k] += Real(0);  // no -0.0 is a gap
      live.mask(weights, Real(-0.0));
      weights_.put(weights);
      add_product<kRowGaps>(totals_, rows_, count_, weights_.data, rows.data, rows.stride,
                            live.keys);
    }

    // Each of this thread's two queries has a factor.
    JF_DEVICE void scale(Real upper, Real lower) {
      JF_ROLLED for (int row = 0; row < rows_; ++row) {
        const Real factor = __shfl_sync(kAllLanes, row < 8 ? upper : lower, row % 8 * 4);
        if (factor == 1) continue;
        JF_ROLLED for (int at = lane_index(); at < count_; at += kWarp) total(row, at) *= factor;
      }
    }

    // The 32 columns from `first` on.
    JF_DEVICE void show(const Square<Real>& square, int first) const {
      const int at = first + lane_index();
      __syncwarp();
      JF_ROLLED for (int row = 0; row < rows_ && at < count_; ++row) square.own(row, lane_index()) =
          Real(total(row, at));
      __syncwarp();
    }

   private:
    JF_DEVICE double& total(int row, int column) const { return totals_[row * count_ + column]; }

    double* totals_;
    Square<Real> weights_;
    int rows_, count_;
  };

 private:
  static constexpr int kLongRow = 512;  // a float32 sum of more terms would lose their last bits

  JF_APART static Pairs<Real> long_dots(const Real* queries, i64 query_stride, const Real* keys,
                                        i64 key_stride, int count, int width) {
    Pairs<double> totals;
    Pairs<Real> part;
    JF_ROLLED for (int at = 0; at < width; at += kLongRow) {
      part = dots_of(queries + at, query_stride, keys + at, key_stride, count,
                     min(width - at, kLongRow));
      for_pairs<double>([&](int k) JF_LAMBDA { totals[k] += part[k]; });
    }
    for_pairs<double>([&](int k) JF_LAMBDA { part[k] = Real(totals[k]); });
    return part;
  }

  JF_APART static Pairs<Real> dots_of(const Real* queries, i64 query_stride, const Real* keys,
                                      i64 key_stride, int count, int width) {
    Pairs<Real> dots;
    queries += (warp_in_block() * kRows + quad()) * query_stride, keys += key_of(0) * key_stride;
    JF_ROLLED for (int left = width; left > 0; left -= kRun, queries += kRun, keys += kRun) {
      Pack<Real, kRun> a[2], b;
      JF_EACH(half, 2) a[half].load(queries + 8 * half * query_stride);
      JF_EACH(eight, kKeys / 8) JF_EACH(odd, 2) {
        if (8 * eight >= count) break;
        b.load(keys + (8 * eight + odd) * key_stride);
        JF_EACH(half, 2) JF_EACH(n, kRun) {
          Real& dot = dots.eights[eight][2 * half + odd];
          dot = ::fma(a[half].items[n], b.items[n], dot);
        }
      }
    }
    return dots;
  }

  template <bool kRowGaps>
  JF_APART static void add_product(double* totals, int rows, int columns, Real* weights,
                                   const Real* values, i64 stride, int keys) {
    JF_ROLLED for (int at = lane_index(); at < columns; at += kWarp) {
      Real sums[kRows] = {};
      JF_ROLLED for (int key = 0; key < keys; ++key) {
        const Real value = values[key * stride + at];
        if (kRowGaps && is_gap(value)) continue;
        JF_EACH(part, kRows / kRun) {
          if (part * kRun >= rows) break;
          Pack<Real, kRun> own;
          own.load(&Square<Real>{weights}.own(part * kRun, key));
          Real* const sum = sums + part * kRun;
          if (value - value == 0) {
            JF_EACH(n, kRun) sum[n] = ::fma(own.items[n], value, sum[n]);
          } else {
            JF_EACH(n, kRun) if (!is_gap(own.items[n])) sum[n] += own.items[n] * value;
          }
        }
      }
      JF_EACH(row, kRows) if (row < rows) totals[row * columns + at] += sums[row];
    }
  }
};

struct Floats : Plain<Fit::Floats, float> {};
struct Doubles : Plain<Fit::Doubles, double> {};

}  // namespace jf::tiles
