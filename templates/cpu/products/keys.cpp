#include "cpu/products/keys.h"

namespace jf::products {
namespace {

constexpr int kJudgedTogether = 32;

// The masks of a full block, for each number of keys.
struct FullMasks {
  u64 words[kSide + 1][kMostQueries];

  FullMasks() {
    for (int count = 0; count <= kSide; ++count) {
      for (u64& word : words[count]) word = lowest_bits(count);
    }
  }
};

i64 words_for(i64 rows) { return rows + ceil_div(rows, kBand); }

// `from + count`, but not past `limit`.
i64 ahead(i64 from, u64 count, i64 limit) {
  return u64(limit) - u64(from) > count ? i64(u64(from) + count) : limit;
}

}  // namespace

Keys::Keys(Worker& worker, int slot, i64 first, i64 last, bool is_needed, RangeOf range,
           JudgeBlock judge, NarrowRow narrow)
    : has_any_(worker.table<bool>(slot, first, last)) {
  const int rows = int(last - first);
  memset(has_any_.data, 0, rows);
  if (!is_needed) return;

  Range ranges[kMostQueries], hull = {INT64_MAX, INT64_MIN};
  for (int row = 0; row < rows; ++row) {
    const Range own = range(first + row);
    ranges[row] = own.start < own.stop ? own : Range{INT64_MIN, INT64_MIN};
    if (own.start < own.stop) hull = {min(hull.start, own.start), max(hull.stop, own.stop)};
  }

  const auto judged = [&](i64 start, i64 stop) { return judge(first, last - 1, start, stop - 1); };
  for (i64 at = hull.start, end; at < hull.stop; at = end) {
    end = ahead(at, kSide, hull.stop);
    const Holds holds = judge ? judged(at, end) : Holds::Always;
    if (holds == Holds::Never) {  // a long stretch is passed in a few leaps
      for (u64 leap = 2 * kSide; leap && end < hull.stop; leap *= 2) {
        const i64 further = ahead(end, leap, hull.stop);
        if (judged(end, further) != Holds::Never) break;
        end = further;
      }
      continue;
    }
    u64 live[kMostQueries];
    i64 next = hull.stop;  // the first key from `end` on that some range has
    Holds here = holds;    // for the next few queries
    for (int row = 0; row < rows; ++row) {
      if (holds == Holds::Sometimes && row % kJudgedTogether == 0 && rows > kJudgedTogether)
        here = judge(first + row, first + min(row + kJudgedTogether, rows) - 1, at, end - 1);
      const i64 start = max(ranges[row].start, at), stop = min(ranges[row].stop, end);
      live[row] =
          start < stop && here != Holds::Never ? lowest_bits(stop - start) << (start - at) : 0;
      if (here == Holds::Sometimes && live[row])
        live[row] = narrow(first + row, live[row], row ? live[row - 1] : 0, at);
      if (ranges[row].stop > end) next = min(next, max(ranges[row].start, end));
    }
    keep(worker, slot, at, first, last, live);
    end = next;
  }

  static const FullMasks full;
  const u64* masks = worker.growing<u64>(slot + 2, masks_);
  for (KeyBlock* block = blocks_; block < blocks_ + count_; ++block) {
    block->next = blocks_[block->number + 1 < count_ ? block->number + 1 : 0].first;
    block->masks = block->is_full ? full.words[block->count()] : masks;
    block->bands = block->is_full ? block->masks : masks + block->rows();
    masks += block->is_full ? 0 : words_for(block->rows());
  }
}

// Adds the smallest block that has all of these pairs. The constructor points it to its masks.
void Keys::keep(Worker& worker, int slot, i64 origin, i64 first, i64 last, u64* live) {
  while (first < last && !live[0]) ++first, ++live;
  while (first < last && !live[last - first - 1]) --last;
  if (first == last) return;

  u64 any = 0, all = ~u64{0};
  for (i64 row = 0; row < last - first; ++row) {
    any |= live[row], all &= live[row];
    has_any_[first + row] |= live[row] != 0;
  }
  const int skipped = __builtin_ctzll(any), end = bit_width(any);
  const bool is_full = all >> skipped == lowest_bits(end - skipped);
  blocks_ = worker.growing<KeyBlock>(slot + 1, count_ + 1);
  blocks_[count_] = {origin + skipped, origin + end, first, last, count_, any >> skipped, is_full};
  ++count_;
  if (is_full) return;
  const int rows = int(last - first);
  u64* const masks = worker.growing<u64>(slot + 2, masks_ + words_for(rows)) + masks_;
  for (int top = 0; top < rows; top += kBand) {
    u64 band = 0;
    for (int row = top; row < min(top + kBand, rows); ++row)
      band |= masks[row] = live[row] >> skipped;
    masks[rows + top / kBand] = band;
  }
  masks_ += words_for(rows);
}

}  // namespace jf::products
