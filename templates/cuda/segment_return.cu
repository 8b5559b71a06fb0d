#include "cuda/segment_return.cuh"

namespace jf {
namespace {

struct RepeatJob {
  char* target;
  const char* source;
  Divider words_per_row;
  Spread spread;  // of words
  int word_bytes;
};

JF_KERNEL repeat_rows_kernel(Faults faults, const __grid_constant__ SmallSettlement settlement,
                             Segments segments, RepeatJob job) {
  if (faults.earlier()) return settlement.run(faults);
  const i64 first = job.spread.first(), last = job.spread.last();
  if (first == last) return;
  Follower<const i64*> follower(segments.starts, segments.count, job.words_per_row.div(first));
  with_word(job.word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    const Word* const source = reinterpret_cast<const Word*>(job.source);
    const i64 width = job.words_per_row.divisor;
    for (i64 word = first + lane_index(); word < last; word += kWarp) {
      const i64 row = job.words_per_row.div(word), segment = follower.find(row);
      const bool inside = row - segments.starts[segment] < segments.copied[segment];
      reinterpret_cast<Word*>(job.target)[word] =
          inside ? source[word + (segment - 1 - row) * width] : zero;
    }
  });
}

}  // namespace

void return_segments(Device& device, const Segments& runs, const Move& forward, bool repeats) {
  const Tensor &target = forward.source, &source = forward.target;
  if (target.numel() == 0) return;
  if (!repeats) return copy_segments(device, runs, {{target, source}});
  const int word = word_bytes(uintptr_t(target.data), uintptr_t(source.data), target.row_bytes());
  const i64 words = target.row_bytes() / word;
  const Spread spread = device.spread(target.rows * words, kWarp * 4);
  const RepeatJob job{target.data, source.data, Divider(words), spread, word};
  device.launch_settling(repeat_rows_kernel, spread.blocks(), runs, job);
}

}  // namespace jf
