// Loops over the vectors of a row or a table. See target.h.
//
// Each form of a loop compiles its body once more, so a target that is not tuned has only the form
// that can do all: a Part at a time.

// Calls `use(lanes)` for a Part at a time.
template <class Use>
JF_INLINE void for_parts(i64 start, i64 stop, Use use) {
  for (i64 at = start; at < stop; at += kLanes) use(part(at, jf::min<i64>(stop - at, kLanes)));
}

// Calls `use(lanes)` for the vectors of a row.
template <class Use>
JF_INLINE void for_columns(i64 width, Use use) {
#if JF_TUNED
  i64 at = 0;
  for (; at + kLanes <= width; at += kLanes) use(Whole{at});
  if (at < width) use(part(at, width - at));
#else
  for_parts(0, width, use);
#endif
}

// Calls `use(block)` for the blocks of a row, of at most kMost vectors.
template <int kMost, class Use>
JF_INLINE void for_blocks(i64 width, Use use) {
  i64 at = 0;
#if JF_TUNED
  // 64 columns, the commonest width, are one block at any size of vector.
  constexpr int kLarge = kMost * kLanes > 64 ? 64 / kLanes : kMost;
  for (; at + kLarge * kLanes <= width; at += kLarge * kLanes) use(Block<kLarge, Whole>{{at}});
  if constexpr (kLarge > 2) {
    for (; at + 2 * kLanes <= width; at += 2 * kLanes) use(Block<2, Whole>{{at}});
  }
#endif
  for_parts(at, width, [&](Part lanes) JF_LAMBDA { use(Block<1, Part>{lanes}); });
}

// A vector for each of a block's.
template <int kVectors>
struct Totals {
  Vec vectors[kVectors];

  JF_INLINE Vec& operator[](int vector) { return vectors[vector]; }
};

template <class Reducer, int kVectors, class Lanes>
JF_INLINE Totals<kVectors> identities(Block<kVectors, Lanes>) {
  Totals<kVectors> totals;
  JF_UNROLL for (int k = 0; k < kVectors; ++k) totals[k] = splat(Reducer::kIdentity);
  return totals;
}

template <int kVectors, class Lanes>
JF_INLINE void store(Table<Real> row, Block<kVectors, Lanes> block, Totals<kVectors>& totals) {
  JF_UNROLL for (int k = 0; k < kVectors; ++k) store(row, block[k], totals[k]);
}

// `add(total, lanes)` returns the total with the terms of those lanes.
template <class Reducer, class Add>
JF_INLINE Real reduce_parts(i64 start, i64 stop, Add add) {
  Vec total = splat(Reducer::kIdentity);
  for_parts(start, stop, [&](Part lanes) JF_LAMBDA { total = lanes.mask ? add(total, lanes) : total; });
  return across_lanes<Reducer>(total);
}

// Reduces kRows rows of one width at once. `add(total, lanes, row)` is as above. The order of each
// row's terms does not depend on kRows.
template <class Reducer, int kRows, class Add>
JF_INLINE void reduce_rows(Real* results, i64 width, Add add) {
  Vec totals[kRows];
  JF_UNROLL for (int k = 0; k < kRows; ++k) totals[k] = splat(Reducer::kIdentity);
  i64 at = 0;
#if JF_TUNED
  Vec odd[kRows];  // a second chain, so that a step need not wait for the one before
  JF_UNROLL for (int k = 0; k < kRows; ++k) odd[k] = splat(Reducer::kIdentity);
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
    JF_UNROLL for (int k = 0; k < 2 * kRows; ++k) {
      Vec& total = k < kRows ? totals[k] : odd[k - kRows];
      total = add(total, Whole{at + k / kRows * kLanes}, k % kRows);
    }
  }
  JF_UNROLL for (int k = 0; k < kRows; ++k) totals[k] = Reducer::combine(totals[k], odd[k]);
#endif
  for_parts(at, width, [&](Part lanes) JF_LAMBDA {
    JF_UNROLL for (int k = 0; k < kRows; ++k) {
      totals[k] = lanes.mask ? add(totals[k], lanes, k) : totals[k];
    }
  });
  JF_UNROLL for (int k = 0; k < kRows; ++k) results[k] = across_lanes<Reducer>(totals[k]);
}

template <class Reducer, class Add>
JF_INLINE Real reduce_columns(i64 width, Add add) {
  Real result;
  const auto add_one = [&](Vec total, auto lanes, int) JF_LAMBDA { return add(total, lanes); };
  reduce_rows<Reducer, 1>(&result, width, add_one);
  return result;
}

// The rows of so many iterations are reduced together, so that they share loads and overlap.
constexpr int kGroup = JF_TUNED ? 4 : 1;

template <class Reducer, class Add>
JF_INLINE void reduce_group(Real* results, i64 width, Add add) {
  reduce_rows<Reducer, kGroup>(results, width, add);
}

// A vector of `value(index)`, for what has no faster form.
template <class Lanes, class Value>
JF_INLINE Vec each_lane(Lanes lanes, Value value) {
  Real values[kLanes] = {};
  _Pragma("GCC unroll 1") for (int lane = 0; lane < lanes.count; ++lane) {
    values[lane] = Real(value(lanes.at + lane));
  }
  return *reinterpret_cast<const Unaligned<Real>*>(values);
}
