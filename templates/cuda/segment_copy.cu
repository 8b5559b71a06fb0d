// The output is what is shared out, so the lengths of the segments have no bearing on the balance.
// Stores are aligned and coalesced wherever the segments begin.
#include "cuda/segment_copy.cuh"

#include "cuda/window.cuh"

namespace jf {
namespace {

constexpr int kInFlight = 4;       // packs that a thread loads before its first store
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

// Of a segment, in words: its source is `shift` further than its target, up to `stop` if it pads.
template <bool kPads>
struct Origin {
  i64 shift;

  JF_DEVICE bool has(i64) const { return true; }
};

template <>
struct Origin<true> {
  i64 shift, stop;

  JF_DEVICE bool has(i64 word) const { return word < stop; }
};

template <bool kPads>
using Staged = Window<ItemStarts, Origin<kPads>, 3 * kWarp>;

// The pack that starts at output word `word`. Words past the output's end repeat its last.
template <bool kPads, class Word, int kWords>
JF_DEVICE Pack<Word, kWords> load_pack(const Staged<kPads>& window, const CopyJob& job, i64 word) {
  const auto source_of = [&](int slot, i64 at) {
    const Origin<kPads>& origin = window.note(slot);
    return origin.has(at) ? reinterpret_cast<const Word*>(job.source) + (at + origin.shift)
                          : reinterpret_cast<const Word*>(job.fill.bytes);
  };
  int slot = window.slot_of(word);
  const Word* const from = source_of(slot, word);
  const i64 last = word + kWords - 1;
  Pack<Word, kWords> pack;
  const bool is_whole = window.left(slot, word) >= kWords && last < job.words &&
                        window.note(slot).has(word) == window.note(slot).has(last);
  if (kWords == 1 || (is_whole && uintptr_t(from) % 16 == 0)) {
    pack.load(from);
    return pack;
  }
#pragma unroll
  for (int k = 0; k < kWords; ++k) {
    const i64 at = min(word + k, job.words - 1);
    slot += window.left(slot, at) == 0;
    pack.items[k] = *source_of(slot, at);
  }
  return pack;
}

template <bool kPads, class Word, int kWords>
JF_DEVICE void copy_run(const Segments& segments, const CopyJob& job) {
  constexpr int kPacks = kWords <= 4 ? kInFlight : 1;  // narrower words are in flight themselves
  Word* const target = reinterpret_cast<Word*>(job.target);
  const i64 last = min(job.spread.last() * kWords, job.words);
  Staged<kPads> window({segments.starts, job.words_per_row}, segments.count, last);
  for (i64 first = job.spread.first() * kWords, end; first < last; first = end) {
    end = window.stage(first, [&](i64 segment, i64 start) {
      Origin<kPads> origin{segments.froms[segment] * job.words_per_row - start};
      if constexpr (kPads) origin.stop = start + segments.copied[segment] * job.words_per_row;
      return origin;
    });
    // The window ends with a whole round of the warp, or failing that with a whole pack.
    const int unit = end - first < kWarp * kWords ? kWords : kWarp * kWords;
    if (end < last) end -= (end - first) & (unit - 1);
    for (i64 word = first + lane_index() * kWords; word < end; word += kPacks * kWarp * kWords) {
      Pack<Word, kWords> packs[kPacks];
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const i64 at = word + k * kWarp * kWords;
        if (at < end) packs[k] = load_pack<kPads, Word, kWords>(window, job, at);
      }
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const i64 at = word + k * kWarp * kWords;
        if (at + kWords <= end) {
          packs[k].store(target + at);
          continue;
        }
#pragma unroll
        for (int part = 0; part < kWords - 1; ++part) {
          if (at + part < end) target[at + part] = packs[k].items[part];
        }
      }
    }
  }
}

template <bool kPads>
JF_KERNEL segment_copy_kernel(Faults faults, const __grid_constant__ SmallSettlement settlement,
                              Segments segments, const __grid_constant__ CopyJobs jobs) {
  if (faults.earlier()) {
    if (blockIdx.y == 0) settlement.run(faults);
    return;
  }
  const CopyJob& job = jobs.items[blockIdx.y];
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
  if (grid.y) device.launch_settling(kernel, grid, segments, jobs);
}

}  // namespace jf
