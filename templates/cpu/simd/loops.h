// Loops over the vectors of a row or a table. See target.h.
//
// Each form of a loop compiles its body once more, so a target that is not tuned has only the form
// that can do all: a Part at a time.

// Calls `use(begin, end)` for each range of outer iterations that this thread claims.
template <class Use>
JF_INLINE void for_claims(Worker& worker, Use use) {
  do use(worker.first, worker.last);
  while (worker.take_more());
}

// Gives a function that calls `use(values...)`.
template <class... Values>
JF_INLINE auto with_copies(Values... values) {
  return [=](auto use) JF_LAMBDA { return use(values...); };
}

// Calls `use(lanes)` for a Part at a time.
template <class Use>
JF_INLINE void for_parts(i64 start, i64 stop, Use use) {
  for (i64 at = start; at < stop; at += kLanes) use(part(at, jf::min<i64>(stop - at, kLanes)));
}

// Calls `use(lanes)` for whole vectors, of which the last may pass the end.
template <class Use>
JF_INLINE void for_vectors(i64 start, i64 stop, Use use) {
#pragma GCC unroll 1
  for (i64 at = 0, count = stop - start; at < count; at += kLanes) use(Whole{start + at});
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

// Where a piece of a range ends that starts at `first`, and has at most `most` iterations.
JF_INLINE i64 end_of_piece(i64 first, i64 stop, u64 most) {
  return first < stop && u64(stop) - u64(first) > most ? first + i64(most) : stop;
}

// Calls `use(block)` for the blocks of a row, of at most kMost vectors.
template <int kMost, class Use>
JF_INLINE void for_blocks(i64 width, Use use) {
  i64 at = 0;
#if JF_TUNED
  // 64 columns, the commonest width, are one block at any size of vector.
  using Large = Block<(kMost * kLanes > 64 ? 64 / kLanes : kMost)>;
  constexpr int kRun = Large::kRun * kLanes;
  for (; at + kRun + (kRun == kLanes) <= width; at += 2 * kRun) {
    use(Large{{at, jf::min(at + kRun, width - kRun)}});
  }
#endif
  for_parts(at, width, [&](Part lanes) JF_LAMBDA { use(SmallBlock{lanes}); });
}

// Wide rows are taken a few at a time, so that each is still read from one end to the other.
JF_INLINE u64 rows_at_a_time(i64 width, u64 otherwise) { return width > 128 ? 8 : otherwise; }

// Reduces the rows of a range into `row`, with a block's totals in registers. `add(block, totals,
// index)` combines one iteration's terms with them.
template <class Reducer, int kMost, class Add>
JF_INLINE void reduce_blocks(Table<Real> row, i64 start, i64 stop, i64 width, Add add) {
  const u64 most = rows_at_a_time(width, UINT64_MAX);
  i64 first = start;
  do {
    const i64 last = end_of_piece(first, stop, most);
    for_blocks<kMost>(width, [&](auto block) JF_LAMBDA {
      Vec totals[decltype(block)::kSize];
      JF_EACH(k, block.kSize) {
        totals[k] = first == start ? splat(Reducer::kIdentity) : load(row, block[k]);
      }
      for (i64 index = first; index < last; ++index) add(block, totals, index);
      JF_EACH(k, block.kSize) store(row, block[k], totals[k]);
    });
    first = last;
  } while (first < stop);
}

// Whether one thread would reduce the range, in one piece for each block.
JF_INLINE bool is_short_bag(i64 start, i64 stop, i64 width) {
  const u64 most = rows_at_a_time(width, Worker::kChunk);
  return JF_TUNED && JF_LIKELY(end_of_piece(start, stop, most) == stop);
}

// Calls `use(block, totals)` for the blocks of a row, with totals that have no terms yet.
template <class Reducer, int kMost, class Use>
JF_INLINE void with_totals(i64 width, Use use) {
  for_blocks<kMost>(width, [&](auto block) JF_LAMBDA {
    Vec totals[decltype(block)::kSize];
    JF_EACH(k, block.kSize) totals[k] = splat(Reducer::kIdentity);
    use(block, totals);
  });
}

// A table of which only these lanes can be read. It stays in its register.
template <class Lanes>
JF_INLINE Table<Real> as_table(Vec& vector, Lanes lanes) {
  return {reinterpret_cast<Real*>(&vector), lanes.at};
}

// A float32 sum loses the last bits of its terms once it has grown. So the functions below sum a
// long range in pieces, and add those up in doubles.

// `sum(first, last, row)` writes the sum of a piece's rows. The doubles are kept in table `slot`.
template <class SumOfPiece>
JF_INLINE void sum_rows(Worker& worker, int slot, i64 start, i64 stop, Table<Real> row, i64 width,
                        SumOfPiece sum) {
  for (i64 first = start, last;; first = last) {
    last = end_of_piece(first, stop, Worker::kChunk);
    sum(first, last, row);
    if (JF_LIKELY(first == start && last == stop)) return;
    worker.add_piece(slot, row.data, width, first == start);
    if (last == stop) return;
  }
}

constexpr i64 kLongestPiece = 128 * kLanes;

template <class Reducer>
JF_INLINE bool needs_pieces(i64 start, i64 stop) {
  if constexpr (JF_DOUBLE || !std::is_same_v<Reducer, Sum>) return false;
  return !JF_LIKELY(end_of_piece(start, stop, kLongestPiece) == stop);
}

// `add(total, lanes)` returns the total with the terms of those lanes.
template <class Reducer, class Add>
JF_INLINE Real reduce_parts(i64 start, i64 stop, Add add) {
  double sum = 0;
  for (i64 first = start, last;; first = last) {
    last = needs_pieces<Reducer>(first, stop) ? first + kLongestPiece : stop;
    Vec total = splat(Reducer::kIdentity);
    for_parts(first, last,
              [&](Part lanes) JF_LAMBDA { total = within(lanes, add(total, lanes), total); });
    const Real found = across_lanes<Reducer, 1>(&total)[0];
    if (JF_LIKELY(last == stop)) return first == start ? found : Real(sum + found);
    sum += found;
  }
}

// Reduces kRows rows of one width, each to its lane of the result. `add(total, lanes, row)` is as
// above. The order of each row's terms does not depend on kRows.
template <class Reducer, int kRows, class Add>
JF_INLINE Vec reduce_rows(i64 width, Add add) {
  // A loop over pieces around the usual case would cost attention a tenth of its speed.
  if (!JF_TUNED || needs_pieces<Reducer>(0, width)) {
    Real found[kLanes] = {};
    JF_EACH(k, kRows) {
      found[k] = reduce_parts<Reducer>(
          0, width, [&](Vec total, Part lanes) JF_LAMBDA { return add(total, lanes, k); });
    }
    return *reinterpret_cast<const Unaligned<Real>*>(found);
  }
  Vec totals[kRows];
  JF_EACH(k, kRows) totals[k] = splat(Reducer::kIdentity);
  for_columns(width, [&](auto lanes) JF_LAMBDA {
    JF_EACH(k, kRows) { totals[k] = within(lanes, add(totals[k], lanes, k), totals[k]); }
  });
  return across_lanes<Reducer, kRows>(totals);
}

template <class Reducer, class Add>
JF_INLINE Real reduce_columns(i64 width, Add add) {
  const auto add_one = [&](Vec total, auto lanes, int) JF_LAMBDA { return add(total, lanes); };
  return reduce_rows<Reducer, 1>(width, add_one)[0];
}

// The rows of so many iterations are reduced together, so that they share loads and overlap.
constexpr int kGroup = JF_TUNED ? 4 : 1;

// Calls `use(first)` with the first iteration of each group.
template <class Use>
JF_INLINE void for_groups(i64 start, i64 stop, Use use) {
  for (i64 first = start; first < stop; first += kGroup) use(first);
}

template <class Reducer, class Add>
JF_INLINE void reduce_group(Real* results, i64 width, Add add) {
  const Vec found = reduce_rows<Reducer, kGroup>(width, add);
  memcpy(results, &found, kGroup * sizeof(Real));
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
