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
constexpr i64 kTurn = 16;       // terms, where two targets take turns
constexpr i64 kGap = 512;       // between the cursors of two tasks, as in partition.cpp

struct Term {
  i64 pick;
  uint32_t row;  // in its block
  float weight;
};

struct Piece {
  i64 block;
  i64 begin, end;  // among the terms
  float* partial;  // for its sums, if the block has other pieces
};

// Two targets that take turns each ask for every other row, so that memory is never idle.
struct Turn {
  i64 mask = 0, own = 0;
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
        sorted_(blocks_ > 1 ? device.call.host_array<Term>(terms.keys.rows + kLookAhead) : nullptr),
        pieces_(sorted_ ? sorted_pieces() : pieces_in_order()) {}

  i64 pieces() const { return pieces_.size; }
  i64 cost() const { return saturating_mul(rows_ + terms_.keys.rows, width_ * sizeof(float)); }
  i64 spare_values() const { return values_in(0); }
  bool has_partials() const { return pieces_.size > blocks_; }

  // Whether their pieces are likely to read the same rows in the same order.
  bool goes_with(const RowAdder& other) const {
    return blocks_ == 1 && other.blocks_ == 1 && pieces() == other.pieces() &&
           terms_.source.data == other.terms_.source.data;
  }

  // The sums of one piece, while its terms are added.
  class Sums {
   public:
    Sums(const RowAdder& adder, i64 piece, float* spare)
        : adder_(adder),
          piece_(adder.pieces_[piece]),
          spare_(spare),
          sums_(adder.cleared_sums(piece_, spare)),
          hot_(adder.rows_in(piece_.block), piece_.end - piece_.begin) {}

    // Adds the next `count` terms. False if none is left.
    bool add(i64 count, Turn turn = {}) {
      const i64 first = piece_.begin, last = piece_.begin = min(first + count, piece_.end);
      adder_.with_types([&](auto element, auto isa) {
        adder_.add<decltype(element)>(isa, first, last, sums_, hot_, turn);
      });
      return last < piece_.end;
    }

    void finish() {
      hot_.finish();
      if (sums_ != spare_) return;
      adder_.with_types([&](auto element, auto isa) {
        adder_.write<decltype(element)>(isa, piece_.block, sums_);
      });
    }

   private:
    const RowAdder& adder_;
    Piece piece_;
    float *const spare_, *const sums_;
    HotSums hot_;
  };

  // Once all pieces are done. It does nothing unless the piece is the first of several.
  void add_partials(i64 piece, float* spare) const {
    with_types([&](auto element, auto isa) { sum_partials<decltype(element)>(isa, piece, spare); });
  }

 private:
  i64 rows_in(i64 block) const { return min(rows_ - (block << shift_), i64{1} << shift_); }
  i64 values_in(i64 block) const { return rows_in(block) * width_; }
  i64 start_of(i64 block) const { return (block << shift_) * width_; }

  template <class Use>
  void with_types(Use use) const {
    among<float, Half, BFloat16>(terms_.target).choose([&](auto element) {
      with_isa([&](auto isa) { use(element, isa); });
    });
  }

  // Calls `use(at, block, term)` for those of these terms that add anything.
  template <class Use>
  JF_INLINE void for_terms(i64 first, i64 last, Use use) const {
    const i64 *const keys = terms_.keys.as<i64>(), *const picks = terms_.picks.as<i64>();
    const double* const weights = terms_.weights.as<double>();
    const u64 rows = rows_, sources = terms_.source.numel() / width_, shift = shift_;
    for (i64 at = first; at < last; ++at) {
      const u64 row = u64(keys[at]) - 1, block = row >> shift;
      if (row >= rows || u64(picks[at]) >= sources) continue;
      use(at, block,
          Term{picks[at], uint32_t(row - (block << shift)), weights ? float(weights[at]) : 1});
    }
  }

  float* partial_for(i64 block, i64 terms) const {
    return terms > kPieceTerms ? device_.call.host_array<float>(values_in(block)) : nullptr;
  }

  // One block needs no sort.
  Span<Piece> pieces_in_order() const {
    const i64 count = terms_.keys.rows, made = max<i64>(ceil_div(count, kPieceTerms), 1);
    Piece* const pieces = device_.call.host_array<Piece>(made);
    for (i64 at = 0; at < made; ++at)
      pieces[at] = {0, at * kPieceTerms, min((at + 1) * kPieceTerms, count), partial_for(0, count)};
    return {pieces, made, true};
  }

  // Every block has at least one.
  Span<Piece> sorted_pieces() const {
    Call& call = device_.call;
    const i64 count = terms_.keys.rows, stride = blocks_ + kGap;
    const i64 tasks = min(device_.tasks_for(count * kPickCost), max<i64>(count / blocks_, 1));
    Term* const sorted = sorted_;
    i64* const cursors = call.host_array<i64>(tasks * stride);
    device_.run(tasks, [&](const Task& task) {
      i64* const counts = cursors + task.index * stride;
      memset(counts, 0, blocks_ * sizeof(i64));
      for_terms(task.first(count), task.last(count),
                [counts](i64, i64 block, const Term&) { ++counts[block]; });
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
        pieces[made++] = {block, first, min(first + kPieceTerms, next), partial_for(block, terms)};
      } while ((first += kPieceTerms) < next);
    }

    device_.run(tasks, [&](const Task& task) {
      i64* const own = cursors + task.index * stride;
      for_terms(task.first(count), task.last(count),
                [own, sorted](i64, i64 block, const Term& term) {
                  Term* const place = sorted + own[block]++;
                  prefetch_to_write(place,
                                    128);  // each block is a stream: more than the hardware follows
                  *place = term;
                });
    });
    memset(sorted + next, 0, kLookAhead * sizeof(Term));
    return {pieces, made, true};
  }

  // Null if the block has no terms, and its zeros are written.
  float* cleared_sums(const Piece& piece, float* spare) const {
    const i64 values = values_in(piece.block), bytes = bytes_of(terms_.target.dtype);
    char* const target = terms_.target.data + start_of(piece.block) * bytes;
    if (piece.begin == piece.end && !piece.partial && !streams_) {
      memset(target, 0, values * bytes);
      return nullptr;
    }
    const bool in_place = bytes == sizeof(float) && !streams_;
    float* const sums = piece.partial ? piece.partial
                        : in_place    ? reinterpret_cast<float*>(target)
                                      : spare;
    memset(sums, 0, values * sizeof(float));
    return sums;
  }

  template <class T, class Target>
  JF_INLINE void add(Target isa, i64 first, i64 last, float* sums, HotSums& hot, Turn turn) const {
    const T* const source = terms_.source.as<T>();
    const i64 width = width_;
    // Nothing has checked the pick that lies ahead.
    const auto add_term = [&](const Term term, u64 ahead) {
      const auto prefetch = [next = uintptr_t(source) + ahead * width * sizeof(T)](i64 at) {
        __builtin_prefetch(reinterpret_cast<const void*>(next + at * sizeof(T)));
        asm volatile("");  // as in prefetch_to_write()
      };
      const T* const from = source + term.pick * width;
      float* const to = sums + term.row * width;
      i64 at = 0;
      for (; at + kStep <= width; at += kStep) {
        for (i64 k = 0; k < kStep; k += 64 / sizeof(T)) prefetch(at + k);
        add_terms(isa, to + at, from + at, kStep, term.weight);
      }
      if (at < width) {
        prefetch(at);
        prefetch(width - 1);
        add_terms(isa, to + at, from + at, width - at, term.weight);
      }
      hot.note(term.row, to, width);
    };
    if (const Term* const sorted = sorted_) {
      for (i64 at = first; at < last; ++at) add_term(sorted[at], sorted[at + kLookAhead].pick);
      return;
    }
    const i64 *const picks = terms_.picks.as<i64>(), final = terms_.keys.rows - 1;
    for_terms(first, last, [&](i64 at, i64, const Term& term) {
      add_term(term, picks[min(((at + 2 * kLookAhead) & ~turn.mask) | turn.own, final)]);
    });
  }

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
    write<T>(isa, block, spare);
  }

  template <class T, class Target>
  JF_INLINE void write(Target isa, i64 block, const float* sums) const {
    T* const to = terms_.target.as<T>() + start_of(block);
    const i64 count = values_in(block);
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
  Term* const sorted_;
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
  // Two that go together take turns, so the second finds each row in the cache, and adds it while
  // the first waits for memory.
  const bool paired = count == 2 && most >= tasks && adders[0].goes_with(adders[1]);
  float* const spares = device.call.host_array<float>(saturating_mul(tasks, 2 * stride));
  const auto for_pieces = [&](i64 targets, auto use) {
    std::atomic<i64> taken{0};
    device.run(tasks, [&](const Task& task) {
      for (i64 turn; (turn = taken++) < most * targets;) {
        const RowAdder& adder = adders[turn % targets];
        if (turn / targets < adder.pieces())
          use(adder, turn / targets, spares + task.index * 2 * stride);
      }
      finish_streams();
    });
  };
  for_pieces(paired ? 1 : count, [&](const RowAdder& adder, i64 piece, float* spare) {
    RowAdder::Sums sums(adder, piece, spare);
    if (paired) {
      RowAdder::Sums other(adders[1], piece, spare + stride);
      while (sums.add(kTurn, {1, 0}) && other.add(kTurn, {1, 1})) continue;
      other.add(kPieceTerms);
      other.finish();
    }
    sums.add(kPieceTerms);
    sums.finish();
  });
  if (!has_partials) return;
  for_pieces(count, [](const RowAdder& adder, i64 piece, float* spare) {
    adder.add_partials(piece, spare);
  });
}

}  // namespace jf
