// The output is what is shared out, so the lengths of the segments have no bearing on the balance.
// Stores are aligned and coalesced wherever the segments begin.
#include "cuda/segment_copy.cuh"

namespace jf {
namespace {

constexpr int kInFlight = 4;       // loads that a thread issues before its first store
constexpr i64 kLongSegment = 128;  // bytes; among shorter ones, few vectors lie within one

struct CopyJob {
  Fill fill;
  char* target;
  const char* source;
  i64 words, words_per_row;
  Spread spread;  // of packs
  int word_bytes;
  bool packed;  // a pack is 16 bytes, not one word
};

struct CopyJobs {
  CopyJob items[kMaxMoves];
};

// Follows a thread through the output, and knows the segment that it is in.
template <bool kPads>
class Cursor {
 public:
  JF_DEVICE Cursor(const Segments& segments, i64 words_per_row, i64 warp_start)
      : starts_{segments.starts, words_per_row},
        froms_(segments.froms),
        copied_(segments.copied),
        last_(segments.count - 1) {
    enter(warp_search(starts_, last_, warp_start));
  }

  // Where output word `word` is in the source. The words that are asked for never fall.
  JF_DEVICE i64 source_of(i64 word) {
    if (word >= end_) enter(gallop(starts_, segment_ + 1, last_, word));
    return word + shift_;
  }

  JF_DEVICE i64 end() const { return end_; }

  // Where the segment's padding begins.
  JF_DEVICE i64 stop() const { return kPads ? stop_ : end_; }

 private:
  struct WordStarts {
    const i64* rows;
    i64 words_per_row;
    JF_INLINE i64 operator[](i64 segment) const { return rows[segment] * words_per_row; }
  };

  JF_DEVICE void enter(i64 segment) {
    segment_ = segment;
    end_ = starts_[segment + 1];
    shift_ = froms_[segment] * starts_.words_per_row - starts_[segment];
    if (kPads) stop_ = starts_[segment] + copied_[segment] * starts_.words_per_row;
  }

  WordStarts starts_;
  const i64 *froms_, *copied_;
  i64 last_, segment_, end_, stop_, shift_;
};

template <bool kPads, class Word, int kWords>
JF_DEVICE void copy_run(const Segments& segments, const CopyJob& job) {
  Word* const target = reinterpret_cast<Word*>(job.target);
  const Word* const source = reinterpret_cast<const Word*>(job.source);
  const i64 last = job.spread.last();
  const Word* const fill = reinterpret_cast<const Word*>(job.fill.bytes);
  Cursor<kPads> cursor(segments, job.words_per_row, job.spread.first() * kWords);
  for (i64 first = job.spread.first() + lane_index(); first < last; first += kWarp * kInFlight) {
    Pack<Word, kWords> packs[kInFlight] = {};
    bool whole[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const i64 word = (first + k * kWarp) * kWords;
      whole[k] = false;
      if (first + k * kWarp >= last) continue;
      const i64 origin = cursor.source_of(word);
      const bool padding = kPads && word >= cursor.stop();
      const Word* const from = padding ? fill : source + origin;
      whole[k] = word + kWords <= (padding ? cursor.end() : cursor.stop());
      if (!whole[k]) {
#pragma unroll 1
        for (i64 at = word; at < min(word + kWords, job.words); ++at) {
          const i64 place = cursor.source_of(at);
          target[at] = kPads && at >= cursor.stop() ? *fill : source[place];
        }
      } else if (kWords == 1 || uintptr_t(from) % 16 == 0) {
        packs[k].load(from);
      } else {
#pragma unroll
        for (int at = 0; at < kWords; ++at) packs[k].items[at] = from[at];
      }
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (whole[k]) packs[k].store(target + (first + k * kWarp) * kWords);
    }
  }
}

template <bool kPads>
JF_KERNEL segment_copy_kernel(Faults faults, Segments segments,
                              const __grid_constant__ CopyJobs jobs) {
  const CopyJob& job = jobs.items[blockIdx.y];
  if (job.spread.first() == job.spread.last() || faults.earlier()) return;
  with_word(job.word_bytes, [&](auto word) {
    using Word = decltype(word);
    if constexpr (sizeof(Word) < 16) {
      if (job.packed) return copy_run<kPads, Word, 16 / sizeof(Word)>(segments, job);
    }
    copy_run<kPads, Word, 1>(segments, job);
  });
}

}  // namespace

void copy_segments(Device& device, const Segments& segments, std::initializer_list<Move> moves,
                   Number fill) {
  CopyJobs jobs{};
  dim3 grid(1, 0);
  for (const auto& [target, source] : moves) {
    if (!target.present) continue;
    const Fill padding = segments.copied ? device.call.fill_of(target.dtype, fill) : Fill{};
    if (target.numel() == 0 || segments.count == 0) continue;
    const i64 bytes = target.rows * target.row_bytes();
    const int word = word_bytes(uintptr_t(source.data), source.row_bytes());
    const bool packed = bytes / segments.count >= kLongSegment;
    const Spread spread = device.spread(ceil_div(bytes, packed ? 16 : word), kWarp * kInFlight);
    jobs.items[grid.y++] = {
        padding, target.data, source.data, bytes / word, source.row_bytes() / word,
        spread,  word,        packed};
    grid.x = max<unsigned>(grid.x, spread.blocks());
  }
  const auto kernel = segments.copied ? segment_copy_kernel<true> : segment_copy_kernel<false>;
  if (grid.y) device.launch(Checks::No, kernel, grid, segments, jobs);
}

}  // namespace jf
