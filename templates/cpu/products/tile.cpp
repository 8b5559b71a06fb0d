#include "cpu/products/tile.h"

#include <sched.h>

#include "cpu/simd/elements.h"

namespace jf::products {
namespace {

constexpr int kSquare = kSide * kSide;
constexpr i64 kLongestPiece = 128;  // of additions to one float, before it is set aside
constexpr int kFewQueries = 3;      // for which transposing the keys costs more than it saves

// Rows start on cache lines.
i64 padded(i64 width) { return saturating_add(max<i64>(width, 1), 15) & -16; }

int piece_of(i64 rest) { return int(min<i64>(rest, kSide)); }

// Whether all of a part of the matrix lies within its memory.
bool is_inside(const Matrix& m, i64 r, i64 rows, i64 c, i64 columns) {
  const __int128 down = __int128(i64(m.row)) * (rows - 1);
  const __int128 along = __int128(i64(m.column)) * (columns - 1), at = m.position(r, c);
  return at + min<__int128>(down, 0) + min<__int128>(along, 0) >= 0 &&
         at + max<__int128>(down, 0) + max<__int128>(along, 0) < m.size;
}

template <class Real>
bool is_plain(const Matrix& m, i64 r, i64 rows, i64 c, i64 columns) {
  return m.column == 1 && m.dtype == dtype_of<Real>() && is_inside(m, r, rows, c, columns);
}

template <class Real>
Lines<const Real> lines_of(const Matrix& m, i64 r, i64 c) {
  return {reinterpret_cast<const Real*>(m.data) + m.position(r, c), i64(m.row)};
}

// Copies up to kSide rows and columns, with zeros up to a whole vector. Each `strip` columns go to
// a part of their own, of kSide rows. `to` has room for whole vectors of rows too, and `spare` is a
// square. True only if all of it is finite.
template <class Real>
bool copy(const Multiplier<Real>& code, Lines<Real> to, int strip, const Matrix& m, i64 r, int rows,
          i64 c, int all, Real* spare) {
  const bool converts = m.dtype != DType::Float64 || sizeof(Real) == 8;
  const bool by_vectors =
      converts && (m.column == 1 || m.row == 1) && is_inside(m, r, rows, c, all);
  bool is_finite = by_vectors && m.column == 1;
  for (int done = 0; done < all; done += strip, to.data += strip * kSide) {
    const int columns = min(all - done, strip);
    const int vectors = code.vectors(columns), filled = vectors * code.lanes;
    const i64 start = m.position(r, c + done);
    if (!by_vectors) {
      for (int row = 0; row < rows; ++row) {
        for (int column = 0; column < filled; ++column) {
          const u64 at = start + row * m.row + column * m.column;
          to[row][column] =
              column < columns && at < u64(m.size) ? read_float(m.data, m.dtype, at) : 0;
        }
      }
    } else if (m.column == 1) {
      is_finite &= code.read(to, {m.data, m.dtype, start, i64(m.row)}, rows, columns);
    } else if (m.dtype == dtype_of<Real>() && rows % code.lanes == 0 && columns == filled) {
      code.transpose(to, lines_of<Real>(m.transposed(), c + done, r), vectors, code.vectors(rows));
    } else {
      code.read({spare, kSide}, {m.data, m.dtype, start, i64(m.column)}, columns, rows);
      memset(spare + columns * kSide, 0, (filled - columns) * kSide * sizeof(Real));
      code.transpose(to, {spare, kSide}, vectors, code.vectors(rows));
    }
  }
  return is_finite;
}

// Rows that lie far apart would push each other out of the cache, so they are copied for a reader
// that comes back to them.
template <class Real>
bool stays_in_place(const Multiplier<Real>& code, const Matrix& m, i64 r, i64 rows, i64 c,
                    i64 columns, bool is_reused) {
  const bool is_near = !is_reused || m.row <= 2 * kSide;
  return is_near && (columns & (code.lanes - 1)) == 0 && is_plain<Real>(m, r, rows, c, columns);
}

template <class Real>
struct Square : Strips<Real> {
  bool is_known_finite;

  Strips<Real> from(const Multiplier<Real>& code, int row, int column) const {
    return {code.part(*this, row, column), this->next};
  }

  bool is_finite(const Multiplier<Real>& code, int rows, int columns) const {
    for (int at = 0; at < columns && !is_known_finite; at += code.strip) {
      if (!code.is_finite(code.part(*this, 0, at), rows, min(columns - at, code.strip)))
        return false;
    }
    return true;
  }
};

// With few queries, a product waits for memory. That comes fastest in the order in which it lies.
void ask_in_order(const Matrix& m, i64 r, i64 rows, i64 c, i64 columns) {
  const bool is_one_run =
      m.column == 1 ? m.row == u64(columns) : m.column == u64(rows) && m.row == 1;
  if (!is_one_run || m.is_panel()) return;
  const u64 bytes = bytes_of(m.dtype), first = uintptr_t(m.data) + m.position(r, c) * bytes;
  for (u64 at = 0; at < rows * columns * bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(first + at));
}

// A copy, unless it can stay in place. One that is not reused is left in whole rows.
template <class Real>
Square<Real> fetch(const Multiplier<Real>& code, const Matrix& m, i64 r, int rows, i64 c,
                   int columns, bool is_reused, Real* squares) {
  if (!is_reused) ask_in_order(m, r, rows, c, columns);
  if (stays_in_place(code, m, r, rows, c, columns, is_reused))
    return {{lines_of<Real>(m, r, c), code.strip}, m.is_known_finite};
  const int width = is_reused ? code.strip : kSide;
  return {{{squares, width}, is_reused ? width * kSide : code.strip},
          copy(code, {squares, width}, width, m, r, rows, c, columns, squares + kSquare)};
}

template <class Real>
bool is_gap(Real factor) {
  return factor == 0 && signbit(factor);
}

// A product whose factors may have gaps.
template <class Real>
struct Product {
  const Multiplier<Real>& code;
  Ahead& ahead;
  bool skips_left, skips_right;  // its gaps, since the other factor has met an infinity or a NaN

  JF_INLINE void operator()(Lines<Real> c, Lines<const Real> a, i64 step, const Strips<Real>& b,
                            int rows, int depth, int vectors, bool adds) const {
    if (!JF_LIKELY(!skips_left && !skips_right))
      return around_gaps(c, a, step, b, rows, depth, vectors, adds);
    code.multiply[rows - 1](c, a, step, b, depth, vectors, adds, ahead);
  }

  [[gnu::noinline]] void around_gaps(Lines<Real> c, Lines<const Real> a, i64 step, Strips<Real> b,
                                     int rows, int depth, int vectors, bool adds) const {
    const int columns = vectors * code.lanes;
    for (; depth > kSide; depth -= kSide, a.data += kSide * step, b.data = b[kSide], adds = true)
      around_gaps(c, a, step, b, rows, kSide, vectors, adds);
    for (int row = 0; row < rows; ++row) {
      Real left[kSide], right[kSquare];
      for (int k = 0; k < depth; ++k) {
        left[k] = a[row][k * step];
        const bool is_out = skips_left && is_gap(left[k]);
        for (int x = 0; x < columns; ++x)
          right[k * kSide + x] = is_out ? 0 : *code.part(b, k, x).data;
      }
      if (!skips_right) {
        code.multiply[0](c.at(row, 0), {left, 0}, 1, {{right, kSide}, code.strip}, depth, vectors,
                         adds, ahead);
        continue;
      }
      for (int x = 0; x < columns; ++x) {
        Real sum = 0;
        for (int k = 0; k < depth; ++k)
          sum += is_gap(*code.part(b, k, x).data) ? 0 : left[k] * right[k * kSide + x];
        c[row][x] = adds ? c[row][x] + sum : sum;
      }
    }
  }
};

// For masked weights, in the rows from `top` to `bottom`, and a factor of `depth` rows.
template <class Real>
Product<Real> weighted(const Multiplier<Real>& code, Ahead& ahead, const KeyBlock& block,
                       Panel<Real> weights, bool has_gaps, i64 top, i64 bottom, Square<Real> factor,
                       int depth, int columns, bool factor_has_gaps) {
  const bool skips = (has_gaps || !block.is_full) && !factor.is_finite(code, depth, columns);
  for (i64 query = top; skips && !has_gaps && query < bottom; ++query) {
    for_runs(block.live(query), block.first, [&](i64 first, i64 last) {  // -0.0 becomes 0.0
      for (i64 key = first; key < last; ++key) weights.row(query)[key] += 0;
    });
  }
  return {code, ahead, skips,
          factor_has_gaps && !code.is_finite(weights.from(top), int(bottom - top), block.count())};
}

// A key that has sums is an index, so it is not negative, and far below 2^40.
i64 stage(i64 sweep, const KeyBlock& block) {
  return sweep < 1 << 22 ? sweep << 40 | min<i64>(block.last, (i64{1} << 40) - 1) : INT64_MAX;
}

void wait_for(const std::atomic<i64>& progress, i64 wanted) {
  for (int tries = 0; progress.load(std::memory_order_acquire) < wanted; ++tries) {
    if (tries > 1000) sched_yield(), --tries;
  }
}

}  // namespace

template <class Real>
Tile<Real>::Tile(Worker& worker, int slot, const Multiplier<Real>& code, const i64* item,
                 std::atomic<i64>* progress, i64 next)
    : first(item[0]),
      last(item[1]),
      item(item + 2),
      worker_(&worker),
      code_(&code),
      progress_(progress),
      ahead_(worker.growing<Ahead>(slot + 2, 1)),
      squares_(worker.table<Real>(slot, 0, 3 * kSquare).data),
      spare_slot_(slot + 1),
      next_(next) {}

template <class Real>
Panel<Real> Tile<Real>::for_queries(int slot, i64 width, bool zeroed) const {
  const i64 stride = padded(width), size = saturating_mul(padded(last - first), stride);
  Real* const data = worker_->table<Real>(slot, 0, size).data;
  if (zeroed) memset(data, 0, (last - first) * stride * sizeof(Real));
  return {data, first, 0, stride};
}

template <class Real>
Panel<Real> Tile<Real>::for_keys(int slot, const KeyBlock& block, i64 width, bool zeroed) const {
  const i64 stride = padded(width);
  Real* const data = worker_->table<Real>(slot, 0, saturating_mul(kSide, stride)).data;
  if (zeroed || block.keys != lowest_bits(block.count()))
    memset(data, 0, block.count() * stride * sizeof(Real));
  return {data, block.first, 0, stride};
}

template <class Real>
Panel<Real> Tile<Real>::for_pairs(int slot, const KeyBlock& block) const {
  return {worker_->table<Real>(slot, 0, (last - first) * kSide).data, first, block.first, kSide};
}

template <class Real>
Table<Real> Tile<Real>::numbers(int slot, const KeyBlock& block) const {
  Real* const data = worker_->table<Real>(slot, 0, kSide).data;
  memset(data, 0, kSide * sizeof(Real));
  return {data, block.first};
}

template <class Real>
Table<double> Tile<Real>::totals(int slot, Reduce how) const {
  const Table<double> totals = worker_->table<double>(slot, first, last);
  const double identity = how == Reduce::Sum ? 0 : how == Reduce::Max ? -HUGE_VAL : HUGE_VAL;
  for (i64 query = first; query < last; ++query) totals[query] = identity;
  return totals;
}

template <class Real>
RowSums<Real> Tile<Real>::row_sums(int slot, i64 width, i64 additions) const {
  return {for_queries(slot, width, additions <= 0), width, slot + 1, first};
}

template <class Real>
void Tile<Real>::want(Wanted& wanted, const Matrix& m, i64 row, i64 rows, i64 column,
                      i64 columns) const {
  const u64 bytes = bytes_of(m.dtype), first = uintptr_t(m.data) + m.position(row, column) * bytes;
  // The processor follows neighbouring rows by itself, and few queries leave no time to spare.
  const bool is_one_run = m.row == u64(columns) && m.column == 1;
  if (m.is_panel() || m.size == 0 || is_one_run || last - this->first <= kFewQueries) return;
  if (m.column == 1) wanted.add(first, m.row * bytes, int(rows), min<i64>(columns, 512) * bytes);
  if (m.column != 1) wanted.add(first, m.column * bytes, piece_of(columns), rows * bytes);
}

// The next head's rows lie beside this one's, from `again` on. After the last head, or if the next
// tile is of the same head, the rows from `after` on are wanted.
template <class Real>
void Tile<Real>::want_next(Wanted& wanted, const Matrix& m, i64 again, i64 after, i64 rows,
                           i64 width) const {
  const bool turns = next_ != last && m.column == 1 && m.row > u64(width);
  const u64 column = turns ? m.origin % m.row : 0;
  if (turns && column + width < m.row) return want(wanted, m, again, rows, width, width);
  want(wanted, m, after, rows, -column, width);
}

template <class Real>
void Tile<Real>::expect(const Matrix& m, i64 width) const {
  want(ahead_->later, m, first, last - first, 0, width);
}

template <class Real>
void Tile<Real>::expect(const Matrix& m, i64 width, const KeyBlock& block) const {
  want(ahead_->soon, m, block.first, block.count(), 0, width);
}

template <class Real>
Matrix Tile<Real>::rows_of(int slot, const Matrix& rows, i64 width) const {
  want_next(ahead_->later, rows, next_, last, last - first, width);
  const bool is_near = rows.row <= u64(padded(width)) || last - first <= 2 * kBand;
  if (width <= 0 || (is_near && is_plain<Real>(rows, first, last - first, 0, width))) return rows;
  bool is_finite = true;
  const Panel<Real> panel = for_queries(slot, width);
  for (i64 query = first; query < last; query += kSide) {
    for (i64 column = 0; column < width; column += kSide) {
      is_finite &= copy(*code_, panel.from(query).at(0, column), kSide, rows, query,
                        piece_of(last - query), column, piece_of(width - column), squares_);
    }
  }
  Matrix copied = panel.matrix(rows.has_gaps);
  copied.is_known_finite = is_finite;
  return copied;
}

// The next square along the keys' rows, or else the first of the next keys. Those may be of the
// next group.
template <class Real>
void Tile<Real>::expect_after(const Matrix& keys, const KeyBlock& block, i64 column,
                              i64 width) const {
  Wanted& soon = ahead_->soon;
  if (const i64 rest = width - column - kSide; rest > 0)
    return want(soon, keys, block.first, kSide, column + kSide, piece_of(rest));
  if (block.next > block.first || next_ == last)
    return want(soon, keys, block.next, kSide, 0, piece_of(width));
  want_next(soon, keys, block.next, block.last, kSide, width);
}

template <class Real>
void Tile<Real>::dots(Panel<Real> to, const KeyBlock& block, const Matrix& queries,
                      const Matrix& keys, i64 width) const {
  const Multiplier<Real>& code = *code_;
  if (width <= 0) memset(to.from(block.top).data, 0, block.rows() * kSide * sizeof(Real));
  // The choice is the same for all of a tile's blocks, so that a pair's dot always has one value.
  const bool by_key =
      last - first <= kFewQueries && keys.column == 1 && !queries.has_gaps && !keys.has_gaps;
  Panel<Real> sums = to;
  for (i64 at = 0; at < width; at += kSide) {
    const int depth = piece_of(width - at);
    const bool adds = at / kSide % kLongestPiece != 0;
    if (at == kLongestPiece * kSide) sums = for_queries(spare_slot_, kSide);
    expect_after(keys, block, at, width);
    if (by_key) {
      const auto b = fetch(code, keys, block.first, block.count(), at, depth, false, squares_);
      const auto a =
          fetch(code, queries, block.top, block.rows(), at, depth, false, squares_ + 2 * kSquare);
      for (int row = 0; row < block.rows(); ++row) {
        code.dots(sums.from(block.top)[row], a[row], b, block.count(), code.vectors(depth), adds);
      }
    } else {
      const auto b = fetch(code, keys.transposed(), at, depth, block.first, block.count(),
                           block.rows() > 2 * kBand, squares_);
      const auto a = lines_of<Real>(queries, block.top, at);
      const Product<Real> multiply = {code, *ahead_,
                                      queries.has_gaps && !b.is_finite(code, depth, block.count()),
                                      keys.has_gaps && !code.is_finite(a, block.rows(), depth)};
      block.for_bands([&](i64 query, int rows, int start, int stop) {
        for (int from = start & -code.lanes, end; from < stop; from = end) {
          const bool is_inside_strip = from & (code.strip - 1);
          end = is_inside_strip ? min((from | (code.strip - 1)) + 1, stop) : stop;
          multiply(sums.from(query).at(0, from), a.at(query - block.top, 0), 1,
                   b.from(code, 0, from), rows, depth, code.vectors(end - from), adds);
        }
      });
    }
    if (sums.data != to.data && ((at / kSide + 1) % kLongestPiece == 0 || at + depth == width))
      code.add(to.from(block.top), sums.from(block.top), block.rows(), kSide, 1);
  }
}

template <class Real>
void Tile<Real>::read(Panel<Real> to, const KeyBlock& block, const Matrix& from) const {
  want(ahead_->later, from, last, last - first, block.first, block.count());
  for (i64 query = block.top; query < block.bottom; query += kSide) {
    const int rows = piece_of(block.bottom - query);
    // A transposition writes whole vectors of rows, for which `to` has no room.
    const Lines<Real> own = from.column == 1 ? to.from(query) : Lines<Real>{squares_, kSide};
    copy(*code_, own, kSide, from, query, rows, block.first, block.count(), squares_ + kSquare);
    if (from.column != 1) memcpy(to.from(query).data, squares_, rows * kSide * sizeof(Real));
  }
}

template <class Real>
void Tile<Real>::write(const Matrix& to, const KeyBlock& block, Panel<Real> from) const {
  const bool by_vectors = to.column == 1 && (to.dtype != DType::Float64 || sizeof(Real) == 8);
  const auto part = [&](i64 query, int rows, i64 start, i64 stop) {
    const Elements place = {to.data, to.dtype, i64(to.position(query, start)), i64(to.row)};
    if (by_vectors)
      return code_->write(place, from.from(query).at(0, start - block.first), rows, stop - start);
    for (i64 row = query; row < query + rows; ++row) {
      for (i64 key = start; key < stop; ++key)
        write_float(to.data, to.dtype, to.position(row, key), from.row(row)[key]);
    }
  };
  if (block.is_full) return part(block.top, block.rows(), block.first, block.last);
  block.for_queries([&](i64 query) {
    for_runs(block.live(query), block.first,
             [&](i64 start, i64 stop) { part(query, 1, start, stop); });
  });
}

template <class Real>
Panel<Real> Tile<Real>::summed(const Strip<Real>& strip, const KeyBlock& block, Panel<Real> values,
                               bool is_first) const {
  if (!strip.keeps(block)) return values;
  const Panel<Real> sums = strip.at(block);
  mask(values, block);
  if (is_first) memset(sums.from(block.top).data, 0, block.rows() * kSide * sizeof(Real));
  code_->add(sums.from(block.top), values.from(block.top), block.rows(), block.count(), 1);
  return sums;
}

template <class Real>
void Tile<Real>::mask(Panel<Real> values, const KeyBlock& block) const {
  if (block.is_full) return;
  code_->blank(values.from(block.top).data, block.masks, block.rows(), lowest_bits(block.count()));
}

template <class Real>
void Tile<Real>::clear(Panel<Real> values, const KeyBlock& block) const {
  const u64 all = lowest_bits(code_->vectors(block.count()) * code_->lanes);
  code_->blank(values.from(block.top).data, block.masks, block.rows(), all);
}

template <class Real>
void Tile<Real>::reduce(Reduce how, Table<double> totals, const KeyBlock& block,
                        Panel<Real> terms) const {
  code_->reduce(how, &totals[block.top], terms.from(block.top).data, block.masks, block.rows());
}

template <class Real>
void Tile<Real>::add_product(const RowSums<Real>& to, const KeyBlock& block, Panel<Real> weights,
                             bool has_gaps, const Matrix& keys) const {
  // Whole bands of new rows are written, and the others added to.
  i64 fresh = block.top + ceil_div(max<i64>(to.begun - block.top, 0), kBand) * kBand;
  for (i64 band = 0; block.top + band * kBand < block.bottom; ++band) {
    if (!block.bands[band]) fresh = max(fresh, block.top + (band + 1) * kBand);
  }
  to.begin(min(fresh, block.bottom));
  to.begun = max(to.begun, block.bottom);
  for (i64 column = 0; column < to.width; column += kSide) {
    const int columns = piece_of(to.width - column), vectors = code_->vectors(columns);
    expect_after(keys, block, column, to.width);
    const auto b = fetch(*code_, keys, block.first, block.count(), column, columns,
                         block.rows() > 2 * kBand, squares_);
    const auto multiply = weighted(*code_, *ahead_, block, weights, has_gaps, block.top,
                                   block.bottom, b, block.count(), columns, keys.has_gaps);
    block.for_bands([&](i64 query, int rows, int start, int stop) {
      multiply(to.from(query).at(0, column), weights.from(query).at(0, start), 1,
               b.from(*code_, start, 0), rows, stop - start, vectors, query < fresh);
    });
  }
}

template <class Real>
void Tile<Real>::add_rows(const RowSums<Real>& to, Panel<Real> terms) const {
  to.begin(last);
  code_->add(to.from(first), terms.from(first), last - first, to.width, 1);
}

template <class Real>
void Tile<Real>::carry(const RowSums<Real>& sums, i64 number, i64 count) const {
  const bool ends = number + 1 == count;
  if (!ends && (number + 1) % kLongestPiece != 0) return;
  sums.begin(last);
  if (count <= kLongestPiece) return;
  const i64 size = (last - first) * sums.stride;
  worker_->add_piece(sums.slot, sums.data, size, number < kLongestPiece);
  if (!ends) sums.begun = first;
}

template <class Real>
void Tile<Real>::across(Panel<Real> sums, const KeyBlock& block, Panel<Real> weights, bool has_gaps,
                        const Matrix& queries, i64 width) const {
  const bool is_reused = block.count() > 2 * kBand;
  const bool at_once =
      stays_in_place(*code_, queries, block.top, block.rows(), 0, width, is_reused);
  const bool clears = !at_once && !block.is_full;
  if (clears) memset(sums.data, 0, block.count() * sums.stride * sizeof(Real));
  for (i64 top = block.top, bottom; top < block.bottom; top = bottom) {
    bottom = at_once ? block.bottom : top + piece_of(block.bottom - top);
    for (i64 column = 0; column < width; column += kSide) {
      const int columns = piece_of(width - column), depth = int(bottom - top);
      const auto b = fetch(*code_, queries, top, depth, column, columns, is_reused, squares_);
      const auto multiply = weighted(*code_, *ahead_, block, weights, has_gaps, top, bottom, b,
                                     depth, columns, queries.has_gaps);
      for (int key = 0; key < block.count(); key += kBand) {
        const int keys = min(block.count() - key, kBand);
        const auto [start, stop] = block.queries_with(lowest_bits(keys) << key, top, bottom);
        if (start == stop) continue;
        multiply(sums.from(block.first + key).at(0, column), {weights.from(start).data + key, 1},
                 kSide, b.from(*code_, int(start - top), 0), keys, int(stop - start),
                 code_->vectors(columns), clears || top > block.top);
      }
    }
  }
}

template <class Real>
void Tile<Real>::await(i64 sweep, const KeyBlock& block) const {
  wait_for(progress_[-1], stage(sweep, block));
}

template <class Real>
void Tile<Real>::pass(i64 sweep, const KeyBlock& block) const {
  const i64 reached = stage(sweep, block);
  if (reached < INT64_MAX) progress_->store(reached, std::memory_order_release);
}

template <class Real>
void Tile<Real>::await_all() const {
  wait_for(progress_[-1], INT64_MAX);
}

template class Tile<float>;
template class Tile<double>;

}  // namespace jf::products
