// A tile: some neighbouring queries, which go through their keys a block at a time.
//
// Generated code computes what lies between the products. Reading operands, multiplying and
// reducing are here. A term that is left out must add nothing, even beside a NaN or an infinity. So
// it is marked by a factor of -0.0, and a product whose other factor is not finite looks for those.
#pragma once

#include <atomic>

#include "cpu/products/ahead.h"
#include "cpu/products/keys.h"

namespace jf::products {

// A tensor or a panel by two of its indices. Any element may be read: outside it, there are zeros.
struct Matrix {
  char* data;
  DType dtype;
  i64 size;
  u64 origin, row, column;  // the position of (0, 0), and the strides. All three may wrap
  bool has_gaps;            // each -0.0 stands for a term that is left out
  bool is_known_finite = false;

  Matrix transposed() const { return {data, dtype, size, origin, column, row, has_gaps}; }
  bool is_panel() const { return size == INT64_MAX; }
  u64 position(i64 r, i64 c) const { return origin + u64(r) * row + u64(c) * column; }
};

// From the positions of (0, 0), (1, 0) and (0, 1).
inline Matrix matrix(const Tensor& tensor, u64 origin, u64 below, u64 beside) {
  return {tensor.data,    tensor.dtype,    tensor.numel(), origin,
          below - origin, beside - origin, false};
}

// Scratch for the rows from `first` and the columns from `start` on, with room for whole vectors.
template <class T>
struct Panel {
  T* data;
  i64 first, start, stride;

  JF_INLINE Table<T> row(i64 index) const { return {data + (index - first) * stride, start}; }
  Lines<T> from(i64 index) const { return {data + (index - first) * stride, stride}; }

  Matrix matrix(bool has_gaps) const {
    const u64 origin = -(u64(first) * stride + u64(start));
    return {
        reinterpret_cast<char*>(data), dtype_of<T>(), INT64_MAX, origin, u64(stride), 1, has_gaps};
  }
};

// A value for each pair, in as many blocks as it keeps for later, and in the latest of the others.
template <class T>
struct Strip {
  struct State {
    i64 filled, latest;
  };
  T* data;
  State* state;
  i64 first, each, kept;

  JF_INLINE Panel<T> at(const KeyBlock& block) const {
    return {data + min(block.number, kept) * each, first, block.first, kSide};
  }

  bool keeps(const KeyBlock& block) const { return block.number < kept; }

  // Whether the block's values have yet to be computed. The caller then does.
  bool lacks(const KeyBlock& block) const {
    if (block.number < state->filled || block.number == state->latest) return false;
    if (block.number == state->filled && block.number < kept) ++state->filled;
    if (block.number >= kept) state->latest = block.number;
    return true;
  }
};

// A row of sums for each query. Those of a long range are carried over into doubles now and then.
template <class Real>
struct RowSums : Panel<Real> {
  i64 width;
  int slot;
  mutable i64 begun;  // the rows from this one on stand for zeros, and have yet to be written

  void begin(i64 stop) const {
    if (begun >= stop) return;
    memset(this->from(begun).data, 0, (stop - begun) * this->stride * sizeof(Real));
    begun = stop;
  }
};

template <class Real>
class Tile {
 public:
  i64 first, last;  // its queries
  const i64* item;  // the values of the loops between its group and its queries

  // `progress` is this tile's, and that of the tile before it lies just before. The worker will
  // probably go on at the query `next`, which is of the next head unless it is this tile's `last`.
  Tile(Worker& worker, int slot, const Multiplier<Real>& code, const i64* item,
       std::atomic<i64>* progress, i64 next);

  // Adds a block's values to those that the strip has from earlier heads, where it keeps them.
  Panel<Real> summed(const Strip<Real>& sums, const KeyBlock&, Panel<Real> values,
                     bool is_first) const;

  // Scratch. Each takes one slot of the worker, but `row_sums` two.
  Panel<Real> for_queries(int slot, i64 width, bool zeroed = false) const;
  Panel<Real> for_keys(int slot, const KeyBlock& block, i64 width, bool zeroed = false) const;
  Panel<Real> for_pairs(int slot, const KeyBlock& block) const;
  Table<Real> numbers(int slot, const KeyBlock& block) const;
  Table<double> totals(int slot, Reduce how) const;
  RowSums<Real> row_sums(int slot, i64 width, i64 additions) const;

  template <class T>
  Strip<T> strip(int slot, const Keys& keys, bool keeps) const {
    const i64 each = (last - first) * kSide, kept = keeps ? min(keys.count(), kMostKept) : 0;
    char* const memory = worker_->table<char>(slot, 0, 64 + (kept + 1) * each * sizeof(T)).data;
    auto* const state = reinterpret_cast<typename Strip<T>::State*>(memory);
    *state = {0, -1};
    return {reinterpret_cast<T*>(memory + 64), state, first, each, kept};
  }

  // The queries' rows of a matrix, or those of a block's keys, are going to be written.
  void expect(const Matrix& matrix, i64 width) const;
  void expect(const Matrix& matrix, i64 width, const KeyBlock&) const;

  // The queries' rows of a matrix, as `dots` needs them.
  Matrix rows_of(int slot, const Matrix& rows, i64 width) const;

  // Values of a block's pairs. Those that are not live may be anything, until they are `masked`.
  void dots(Panel<Real> to, const KeyBlock&, const Matrix& queries, const Matrix& keys,
            i64 width) const;
  void read(Panel<Real> to, const KeyBlock&, const Matrix& from) const;
  void write(const Matrix& to, const KeyBlock&, Panel<Real> from) const;
  void mask(Panel<Real> values, const KeyBlock&) const;
  void clear(Panel<Real> values, const KeyBlock&) const;  // the same, and past the last key

  // Sums over a block's keys, for each query.
  void reduce(Reduce how, Table<double> totals, const KeyBlock&, Panel<Real> terms) const;
  void add_product(const RowSums<Real>& to, const KeyBlock&, Panel<Real> weights, bool has_gaps,
                   const Matrix& keys) const;
  void add_rows(const RowSums<Real>& to, Panel<Real> terms) const;
  // After each of `count` additions.
  void carry(const RowSums<Real>& sums, i64 number, i64 count) const;

  // Sums over the tile's queries, for each of a block's keys.
  void across(Panel<Real> to, const KeyBlock&, Panel<Real> weights, bool has_gaps,
              const Matrix& queries, i64 width) const;

  // Tiles add to a key's sums in their order. This waits until the tiles before have passed the
  // block in the same sweep, and `pass` tells the later ones that this tile has.
  void await(i64 sweep, const KeyBlock&) const;
  void pass(i64 sweep, const KeyBlock&) const;
  void await_all() const;

 private:
  static constexpr i64 kMostKept = 128;

  void want(Wanted&, const Matrix&, i64 row, i64 rows, i64 column, i64 columns) const;
  void want_next(Wanted&, const Matrix&, i64 again, i64 after, i64 rows, i64 width) const;
  void expect_after(const Matrix& keys, const KeyBlock&, i64 column, i64 width) const;

  Worker* worker_;
  const Multiplier<Real>* code_;
  std::atomic<i64>* progress_;
  Ahead* ahead_;
  Real* squares_;  // three of kSide by kSide
  int spare_slot_;
  i64 next_;
};

}  // namespace jf::products
