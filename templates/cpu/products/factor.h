// A matrix that a recurrence multiplies by in each iteration, packed once for all of them.
#pragma once

#include "cpu/products/multiplier.h"
#include "cpu/simd/worker.h"

namespace jf::products {

template <class Real>
class Factor {
 public:
  static i64 room(i64 rows, i64 columns) {
    return saturating_mul(rows, saturating_add(columns, kSide));
  }

  // `read(row, first column, count, to)` gives whole vectors.
  template <class Read>
  JF_INLINE Factor(const Multiplier<Real>& code, Real* room, i64 rows, i64 columns,
                   const Read& read)
      : code_(code),
        strips_{{room, code.strip}, rows * code.strip},
        rows_(rows),
        columns_(columns) {
    for (i64 first = 0; first < columns; first += code.strip) {
      for (i64 row = 0; row < rows; ++row, room += code.strip) {
        read(row, first, min<i64>(columns - first, code.strip), room);
      }
    }
  }

  // For `count` rows on both sides, which are `stride` apart.
  [[gnu::noinline]] void multiply(Real* result, const Real* left, i64 stride, int count) const {
    static thread_local Ahead nothing;
    for (int row = 0; row < count && rows_ == 0; ++row) {
      memset(result + row * stride, 0, columns_ * sizeof(Real));
    }
    for (i64 column = 0; column < columns_; column += kSide) {
      const int vectors = code_.vectors(min<i64>(columns_ - column, kSide));
      for (i64 first = 0; first < rows_; first += kSide) {
        const Strips<Real> part{strips_.at(first, column / code_.strip * strips_.next),
                                strips_.next};
        for (int row = 0; row < count; row += kBand) {
          code_.multiply[min(count - row, kBand) - 1](
              {result + row * stride + column, stride}, {left + row * stride + first, stride}, 1,
              part, int(min<i64>(rows_ - first, kSide)), vectors, first > 0, nothing);
        }
      }
    }
  }

 private:
  const Multiplier<Real>& code_;
  Strips<Real> strips_;
  i64 rows_, columns_;
};

}  // namespace jf::products
