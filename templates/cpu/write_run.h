// Writes one run of a multi_copy, in blocks of the processor's width.
#pragma once

#include "cpu/isa.h"

namespace jf {

constexpr i64 kCopyCost = 96;        // of a run, in bytes copied
constexpr i64 kLongCopy = 64 << 10;  // bytes from which memcpy is faster than a loop of blocks
constexpr i64 kLine = 64;            // bytes

// How far the last block of a copy may overrun: inside its source, and into what the same task
// writes later.
struct Limits {
  const char *to, *from;
};

template <int kBlock>
JF_INLINE void copy_bytes(char* to, const char* from, i64 bytes, Limits limits) {
  const i64 room = bytes + kBlock;
  if (JF_LIKELY(bytes <= kLongCopy && room <= limits.to - to && room <= limits.from - from)) {
    copy_block<kBlock>(to, from);
    for (i64 at = kBlock; at < bytes; at += kBlock) copy_block<kBlock>(to + at, from + at);
  } else {
    memcpy(to, from, bytes);
  }
}

template <int kBlock, class Word>
JF_INLINE void repeat_word(char* to, const char* from, i64 bytes, const char* limit) {
  typedef Word Block __attribute__((vector_size(kBlock), aligned(1), may_alias));
  Word word;
  memcpy(&word, from, sizeof(word));
  const Block block = Block{} + word;
  const i64 in_blocks = min(bytes, limit - to - kBlock + 1);
  i64 at = 0;
  for (; at < min(bytes, limit - to - 2 * kLine + 1); at += 2 * kLine) {
    for (i64 k = 0; k < 2 * kLine; k += kBlock) *reinterpret_cast<Block*>(to + at + k) = block;
  }
  for (; at < in_blocks; at += kBlock) *reinterpret_cast<Block*>(to + at) = block;
  for (; at < bytes; at += sizeof(word)) memcpy(to + at, &word, sizeof(word));
}

// Writes `bytes` from the endless repetition of the `period` bytes at `from`, starting `skipped`
// bytes into it. With no period they are zeros.
template <int kBlock>
JF_INLINE void write_run(char* to, const char* from, i64 period, i64 skipped, i64 bytes,
                         Limits limits) {
  if (skipped + bytes <= period) return copy_bytes<kBlock>(to, from + skipped, bytes, limits);
  if (period == 0) return void(memset(to, 0, bytes));
  i64 phase = skipped ? skipped % period : 0;
  if (phase == 0 && (period == 4 || period == 8) && (bytes & (period - 1)) == 0) {
    if (period == 4) return repeat_word<kBlock, uint32_t>(to, from, bytes, limits.to);
    return repeat_word<kBlock, u64>(to, from, bytes, limits.to);
  }
  for (i64 part; bytes > 0; to += part, bytes -= part, phase = 0) {
    prefetch_to_write(to, 8 * kLine);
    copy_bytes<kBlock>(to, from + phase, part = min(period - phase, bytes), limits);
  }
}

}  // namespace jf
