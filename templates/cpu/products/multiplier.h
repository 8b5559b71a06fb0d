// The vector code under a tiled step. It is compiled once for each target, and knows no op.
#pragma once

#include "cpu/products/ahead.h"
#include "include/tensor.h"

namespace jf::products {

constexpr int kSide = 64;  // the keys of a block, and the sides of an operand in the L1 cache
constexpr int kBand = 6;   // the rows whose sums are in registers together

// Some rows, `stride` elements apart.
template <class T>
struct Lines {
  T* data;
  i64 stride;

  T* operator[](i64 row) const { return data + row * stride; }
  Lines at(i64 row, i64 column) const { return {data + row * stride + column, stride}; }
  operator Lines<const T>() const { return {data, stride}; }
};

// The right factor of a product, which is read in strips of `Multiplier::strip` columns. It is read
// fastest if each strip's rows lie together.
template <class Real>
struct Strips : Lines<const Real> {
  i64 next;  // from one strip to the next
};

// Elements of any floating dtype, from the position `first` of a tensor on.
struct Elements {
  char* data;
  DType dtype;
  i64 first, stride;
};

enum class Reduce { Sum, Max, Min };

// Where a function takes `vectors`, each row has room for that many whole ones. In `live`, bit k of
// a row's word stands for its column k.
template <class Real>
struct Multiplier {
  using In = Lines<const Real>;
  using Out = Lines<Real>;

  int lanes, strip;

  // c = a b, or c += a b, for 1 to kBand rows. The columns of `a` are `step` elements apart.
  void (*multiply[kBand])(const Out& c, const In& a, i64 step, const Strips<Real>& b, int depth,
                          int vectors, bool adds, Ahead& ahead);
  // The same for one row and `b` transposed, with no need to transpose it. `b` has `keys` rows.
  void (*dots)(Real* c, const Real* a, In b, int keys, int vectors, bool adds);
  void (*transpose)(Out to, In from, int row_vectors, int column_vectors);

  // Converts. `read` fills the rest of each row's last vector with zeros, and tells whether all is
  // finite.
  bool (*read)(Out to, Elements from, i64 rows, i64 columns);
  void (*write)(Elements to, In from, i64 rows, i64 columns);
  void (*add)(Out to, In from, i64 rows, i64 columns, Real factor);
  bool (*is_finite)(In from, int rows, int columns);

  // For rows of kSide. The first puts -0.0 in the columns that are among `all`, but not live.
  void (*blank)(Real* rows, const u64* live, int count, u64 all);
  void (*reduce)(Reduce, double* totals, const Real* rows, const u64* live, int count);

  Lines<const Real> part(const Strips<Real>& b, int row, int column) const {
    return b.at(row, (column >> __builtin_ctz(strip)) * b.next + (column & (strip - 1)));
  }

  int vectors(i64 columns) const { return int(u64(columns + lanes - 1) >> __builtin_ctz(lanes)); }
};

}  // namespace jf::products
