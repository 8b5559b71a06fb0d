#include "cpu/rows.h"

namespace jf {
namespace {

// Rows of at least kBlock bytes. The last block overlaps the one before it, so nothing overruns.
template <bool kGather, int kBlock, bool kExact, bool kLoop = false>
JF_INLINE void move_sized(Rows to, Rows from, const i64* index, i64 count, i64 bytes) {
  constexpr i64 kLookAhead = kLoop ? 4 : 16;
  // The hardware does not follow a target whose rows lie far apart, as a shared output's do.
  const i64 ahead = u64(to.stride) * 6;
  for (i64 k = 0; k < count; ++k) {
    char* const target = to.data + (kGather ? k : index[k]) * to.stride;
    const char* const source = from.data + (kGather ? index[k] : k) * from.stride;
    const char* const next =
        kGather ? from.data + index[min(k + kLookAhead, count - 1)] * from.stride : source;
    const auto prefetch = [&](i64 offset) {
      if (!kGather) return;
      __builtin_prefetch(next + offset);
      prefetch_to_write(target + offset, ahead);
    };
    if (!kGather) prefetch_to_write(target, 128);  // where the same bucket's next rows will go
    if constexpr (kLoop) {
      for (i64 offset = 0; offset < bytes - kBlock; offset += kBlock) {
        prefetch(offset);
        copy_block<kBlock>(target + offset, source + offset);
      }
    } else {
      prefetch(0);
      copy_block<kBlock>(target, source);
    }
    if constexpr (!kExact) {
      prefetch(bytes - 1);
      copy_block<kBlock>(target + bytes - kBlock, source + bytes - kBlock);
    }
  }
}

template <bool kGather, int kBlock>
JF_INLINE void move_short(Rows to, Rows from, const i64* index, i64 count, i64 bytes) {
  if (bytes == kBlock) return move_sized<kGather, kBlock, true>(to, from, index, count, bytes);
  if constexpr (kBlock > 1) {
    if (bytes > kBlock) return move_sized<kGather, kBlock, false>(to, from, index, count, bytes);
    move_short<kGather, kBlock / 2>(to, from, index, count, bytes);
  }
}

template <bool kGather>
void move_any(Rows to, Rows from, const i64* index, i64 count, i64 bytes) {
  if (bytes > 4096) {
    for (i64 k = 0; k < count; ++k) {
      memcpy(to.data + (kGather ? k : index[k]) * to.stride,
             from.data + (kGather ? index[k] : k) * from.stride, bytes);
    }
    return;
  }
  with_isa([&](auto) {
    if (bytes > 128) return move_sized<kGather, 64, false, true>(to, from, index, count, bytes);
    move_short<kGather, 64>(to, from, index, count, bytes);
  });
}

}  // namespace

void gather_rows(Rows to, Rows from, const i64* index, i64 count, i64 row_bytes) {
  move_any<true>(to, from, index, count, row_bytes);
}

void scatter_rows(Rows to, Rows from, const i64* index, i64 count, i64 row_bytes) {
  move_any<false>(to, from, index, count, row_bytes);
}

}  // namespace jf
