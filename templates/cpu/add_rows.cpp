// The target is cut into blocks that fit the cache, and the terms are sorted by their blocks alone.
// So nothing is done for each row but to write it, and a small table reads its source in order.
//
// A block's terms are added in pieces of a fixed size, which threads share. If it has several, each
// has sums of its own, and those are added up in order. So the bits do not depend on the threads.
#include "cpu/add_rows.h"

#include <atomic>
#include <new>

#include "cpu/streams.h"
#include "cpu/sums.h"

namespace jf {
namespace {

constexpr i64 kBlockValues = 32 << 10;
constexpr i64 kPieceTerms = 16 << 10;
constexpr i64 kStep = 32;       // values of a row, added with no loop
constexpr i64 kLookAhead = 16;  // terms
constexpr i64 kGap = 512;       // between the cursors of two tasks, as in partition.cpp

struct Term {
  i64 pick;
  uint32_t row;  // in its block
  float weight;
};

struct Piece {
  i64 block;
  const Term *begin, *end;
  float* partial;  // for its sums, if the block has other pieces
};

// For one target.
class RowAdder {
 public:
  RowAdder(Device& device, const RowTerms& terms)
      : device_(device),
        terms_(terms),
        width_(terms.width),
        rows_(terms.target.numel() / width_),
        shift_(63 - __builtin_clzll(max<i64>(kBlockValues / width_, 1))),
        blocks_(((rows_ - 1) >> shift_) + 1),
        streams_(terms.target.numel() * bytes_of(terms.target.dtype) >= kStreamedBytes),
        pieces_(blocks_ == 1 ? pieces_in_order() : sorted_pieces()) {}

  i64 pieces() const { return pieces_.size; }
  i64 cost() const { return saturating_mul(rows_ + terms_.keys.rows, width_ * sizeof(float)); }
  i64 spare_values() const { return values_in(0); }
  bool has_partials() const { return pieces_.size > blocks_; }

  // Each piece is run once, and then each again to add up the partial sums.
  void run(i64 piece, bool is_again, float* spare) const {
    among<float, Half, BFloat16>(terms_.target).choose([&](auto element) {
      with_isa([&](auto isa) {
        if (is_again) return sum_partials<decltype(element)>(isa, piece, spare);
        sum_piece<decltype(element)>(isa, pieces_[piece], spare);
      });
    });
  }

 private:
  i64 rows_in(i64 block) const { return min(rows_ - (block << shift_), i64{1} << shift_); }
  i64 values_in(i64 block) const { return rows_in(block) * width_; }
  i64 start_of(i64 block) const { return (block << shift_) * width_; }

  // Calls `use(block, term)` for those of these terms that add anything.
  template <class Use>
  JF_INLINE void for_terms(i64 first, i64 last, Use use) const {
    const i64 *const keys = terms_.keys.as<i64>(), *const picks = terms_.picks.as<i64>();
    const double* const weights = terms_.weights.as<double>();
    const u64 rows = rows_, sources = terms_.source.numel() / width_, shift = shift_;
    for (i64 at = first; at < last; ++at) {
      const u64 row = u64(keys[at]) - 1, block = row >> shift;
      if (row >= rows || u64(picks[at]) >= sources) continue;
      use(block,
          Term{picks[at], uint32_t(row - (block << shift)), weights ? float(weights[at]) : 1});
    }
  }

  float* partial_for(i64 block, i64 terms) const {
    return terms > kPieceTerms ? device_.call.host_array<float>(values_in(block)) : nullptr;
  }

  // One block needs no sort.
  Span<Piece> pieces_in_order() const {
    const i64 count = terms_.keys.rows, made = max<i64>(ceil_div(count, kPieceTerms), 1);
    Term* const all = device_.call.host_array<Term>(count + kLookAhead);
    Piece* const pieces = device_.call.host_array<Piece>(made);
    for (i64 at = 0; at < made; ++at)
      pieces[at] = {0, all + at * kPieceTerms, nullptr, partial_for(0, count)};
    device_.run(min(device_.tasks_for(count * kPickCost), made), [&](const Task& task) {
      for (i64 at = task.first(made); at < task.last(made); ++at) {
        const i64 first = at * kPieceTerms, last = min(first + kPieceTerms, count);
        Term* next = all + first;
        for_terms(first, last, [&next](i64, const Term& term) { *next++ = term; });
        pieces[at].end = next;
        memset(next, 0, (all + last - next) * sizeof(Term));
      }
    });
    memset(all + count, 0, kLookAhead * sizeof(Term));
    return {pieces, made, true};
  }

  // Every block has at least one.
  Span<Piece> sorted_pieces() const {
    Call& call = device_.call;
    const i64 count = terms_.keys.rows, stride = blocks_ + kGap;
    const i64 tasks = min(device_.tasks_for(count * kPickCost), max<i64>(count / blocks_, 1));
    Term* const sorted = call.host_array<Term>(count + kLookAhead);
    i64* const cursors = call.host_array<i64>(tasks * stride);
    device_.run(tasks, [&](const Task& task) {
      i64* const counts = cursors + task.index * stride;
      memset(counts, 0, blocks_ * sizeof(i64));
      for_terms(task.first(count), task.last(count),
                [counts](i64 block, const Term&) { ++counts[block]; });
    });

    Piece* const pieces = call.host_array<Piece>(blocks_ + count / kPieceTerms);
    i64 made = 0, next = 0;
    for (i64 block = 0; block < blocks_; ++block) {
      i64 first = next;
      for (i64 task = 0; task < tasks; ++task) {
        i64& cursor = cursors[task * stride + block];
        next += cursor;
        cursor = next - cursor;
      }
      const i64 terms = next - first;
      do {
        pieces[made++] = {block, sorted + first, sorted + min(first + kPieceTerms, next),
                          partial_for(block, terms)};
      } while ((first += kPieceTerms) < next);
    }

    device_.run(tasks, [&](const Task& task) {
      i64* const own = cursors + task.index * stride;
      for_terms(task.first(count), task.last(count), [own, sorted](i64 block, const Term& term) {
        Term* const place = sorted + own[block]++;
        prefetch_to_write(place, 128);  // each block is a stream: more than the hardware follows
        *place = term;
      });
    });
    memset(sorted + next, 0, kLookAhead * sizeof(Term));
    return {pieces, made, true};
  }

  template <class T, class Target>
  JF_INLINE void sum_piece(Target isa, const Piece& piece, float* spare) const {
    T* const target = terms_.target.as<T>() + start_of(piece.block);
    const i64 values = values_in(piece.block), width = width_;
    if (piece.begin == piece.end && !piece.partial && !streams_)
      return void(memset(target, 0, values * sizeof(T)));
    const bool in_place = std::is_same_v<T, float> && !streams_;
    float* const sums = piece.partial ? piece.partial
                        : in_place    ? reinterpret_cast<float*>(target)
                                      : spare;
    memset(sums, 0, values * sizeof(float));
    HotSums hot(rows_in(piece.block), piece.end - piece.begin);
    const T* const source = terms_.source.as<T>();
    for (const Term *term = piece.begin, *const end = piece.end; term < end; ++term) {
      const T *const from = source + term->pick * width, *const next =
                                                             source + term[kLookAhead].pick * width;
      float *const to = sums + term->row * width, weight = term->weight;
      i64 at = 0;
      for (; at + kStep <= width; at += kStep) {
        for (i64 k = at; k < at + kStep; k += 64 / sizeof(T)) __builtin_prefetch(next + k);
        add_terms(isa, to + at, from + at, kStep, weight);
      }
      if (at < width) {
        __builtin_prefetch(next + at);
        __builtin_prefetch(next + width - 1);
        add_terms(isa, to + at, from + at, width - at, weight);
      }
      hot.note(term->row, to, width);
    }
    hot.finish();
    if (sums == spare) write(isa, target, sums, values);
  }

  // Does nothing unless the piece is the first of several.
  template <class T, class Target>
  JF_INLINE void sum_partials(Target isa, i64 first, float* spare) const {
    const Span<Piece> pieces = pieces_;
    constexpr i64 kAtOnce = 256;
    const i64 block = pieces[first].block, values = values_in(block);
    if (!pieces[first].partial || (first && pieces[first - 1].block == block)) return;
    for (i64 base = 0; base < values; base += kAtOnce) {
      const i64 size = min(kAtOnce, values - base);
      double totals[kAtOnce] = {};
      for (i64 at = first; at < pieces.size && pieces[at].block == block; ++at) {
        for (i64 k = 0; k < size; ++k) totals[k] += pieces[at].partial[base + k];
      }
      for (i64 k = 0; k < size; ++k) spare[base + k] = float(totals[k]);
    }
    write(isa, terms_.target.as<T>() + start_of(block), spare, values);
  }

  template <class T, class Target>
  JF_INLINE void write(Target isa, T* to, const float* sums, i64 count) const {
    if constexpr (!std::is_same_v<T, float>) {
      store_narrowed(isa, to, sums, count);
    } else {
      i64 at = streams_ ? min<i64>(-uintptr_t(to) % 64 / sizeof(float), count) : count;
      memcpy(to, sums, at * sizeof(float));
      for (; at + 16 <= count; at += 16) {
        for (i64 k = at; k < at + 16; k += 4) stream(to + k, sums + k);
      }
      memcpy(to + at, sums + at, (count - at) * sizeof(float));
    }
  }

  Device& device_;
  const RowTerms& terms_;
  const i64 width_, rows_;
  const int shift_;  // a block has 2 ** shift_ rows
  const i64 blocks_;
  const bool streams_;
  const Span<Piece> pieces_;
};

}  // namespace

void add_rows(Device& device, std::initializer_list<RowTerms> sums) {
  RowAdder* const adders = device.call.host_array<RowAdder>(sums.size());
  i64 count = 0, most = 0, cost = 0, stride = 0;
  bool has_partials = false;
  for (const RowTerms& terms : sums) {
    if (terms.target.numel() == 0) continue;
    const RowAdder& adder = *new (adders + count++) RowAdder(device, terms);
    most = max(most, adder.pieces());
    cost = saturating_add(cost, adder.cost());
    stride = max(stride, adder.spare_values() + kGap);
    has_partials |= adder.has_partials();
  }
  if (count == 0) return;
  const i64 tasks = min(device.tasks_for(cost), most * count);
  float* const spare = device.call.host_array<float>(saturating_mul(tasks, stride));
  const auto run_pieces = [&](bool is_again) {
    std::atomic<i64> taken{0};
    device.run(tasks, [&](const Task& task) {
      // The targets take turns, so that small ones with one source find its rows in the cache.
      for (i64 turn; (turn = taken++) < most * count;) {
        const RowAdder& adder = adders[turn % count];
        if (turn / count < adder.pieces())
          adder.run(turn / count, is_again, spare + task.index * stride);
      }
      finish_streams();
    });
  };
  run_pieces(false);
  if (has_partials) run_pieces(true);
}

}  // namespace jf
