#include "cpu/copy_marked.h"

namespace jf {
namespace {

// Copies the rows that `count` words mark, of which the first starts at `from`. Rows of kBytes are
// copied singly, unless nearly all are marked. Others, for which it is 0, are copied in runs.
template <int kBytes>
void copy_words(const u64* words, i64 count, const char* from, char* to, i64 row_bytes) {
  for (const u64* const end = words + count; words < end; ++words, from += 64 * row_bytes) {
    const bool singly = kBytes && __builtin_popcountll(~*words) > 3;
    for (u64 bits = *words; bits;) {
      const int first = __builtin_ctzll(bits);
      if (singly) {
        memcpy(to, from + first * kBytes, kBytes);
        to += kBytes;
        bits &= bits - 1;
      } else {
        const u64 rest = bits & (bits + (bits & -bits));  // without the lowest run of ones
        const i64 bytes = __builtin_popcountll(bits ^ rest) * row_bytes;
        memcpy(to, from + first * row_bytes, bytes);
        to += bytes;
        bits = rest;
      }
    }
  }
}

void copy_words(const u64* words, i64 first, i64 count, const Move& move, i64 row) {
  const i64 bytes = move.source.row_bytes();
  const char* const from = move.source.data + first * 64 * bytes;
  char* const to = move.target.data + row * bytes;
  with_isa([=](auto) {
    if (bytes == 8) return copy_words<8>(words, count, from, to, bytes);
    if (bytes == 4) return copy_words<4>(words, count, from, to, bytes);
    copy_words<0>(words, count, from, to, bytes);
  });
}

u64 without_lowest(u64 bits, i64 count) {
  for (; count > 0; --count) bits &= bits - 1;
  return bits;
}

// Fills rows [first, last) of the target. Its ends may lie inside words.
void copy_between(const Tensor& marks, const i64* starts, const Move& move, i64 first, i64 last) {
  const u64* const words = marks.as<u64>();
  const i64 low = last_at_most(starts, 0, marks.rows - 1, first);
  const i64 high = last_at_most(starts, low, marks.rows - 1, last - 1);
  const auto copy_part = [&](i64 word) {
    const u64 bits = without_lowest(words[word], first - starts[word]) &
                     ~without_lowest(words[word], min<i64>(last - starts[word], 64));
    copy_words(&bits, word, 1, move, max(first, starts[word]));
  };
  copy_part(low);
  if (high == low) return;
  copy_words(words + low + 1, low + 1, high - low - 1, move, starts[low + 1]);
  copy_part(high);
}

}  // namespace

void copy_marked(Device& device, const Tensor& marks, const Tensor& starts,
                 std::initializer_list<Move> moves) {
  const i64 rows = starts.as<i64>()[marks.rows];
  i64 row_bytes = 0;
  for (const Move& move : moves) row_bytes += move.target.present ? move.source.row_bytes() : 0;
  device.run(device.tasks_for(saturating_mul(rows, row_bytes + 8)), [&](const Task& task) {
    const i64 first = task.first(rows), last = task.last(rows);
    for (const Move& move : moves) {
      if (first == last || !move.target.present || move.target.numel() == 0) continue;
      copy_between(marks, starts.as<i64>(), move, first, last);
    }
  });
}

}  // namespace jf
