// Host memory that lasts as long as one call. A small call needs no allocation at all.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "include/base.h"

namespace jf {

// Fresh memory costs a page fault for every 4 KiB that is written, which can take longer than the
// op itself. With this advice it is one for every 2 MiB, where the system allows that.
inline void prefer_huge_pages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHuge - 1) & ~(kHuge - 1);
  const uintptr_t end = (uintptr_t(data) + bytes) & ~(kHuge - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

class Arena {
 public:
  Arena() {}
  Arena(const Arena&) = delete;

  ~Arena() {
    while (blocks_) {
      void* next = *static_cast<void**>(blocks_);
      free(blocks_);
      blocks_ = next;
    }
  }

  // Aligned to a cache line, so that threads can own what they are handed. Null if there is none.
  void* take(i64 bytes) {
    if (bytes > INT64_MAX - 2 * kLine) return nullptr;
#ifdef JF_SANITIZED  // a block of its own, which ends where the request does
    void* exact;
    if (posix_memalign(&exact, kLine, kLine + bytes)) return nullptr;
    *static_cast<void**>(exact) = blocks_;
    return static_cast<char*>(blocks_ = exact) + kLine;
#endif
    bytes = (bytes + kLine - 1) / kLine * kLine;
    if (bytes <= kInline - used_) {
      used_ += bytes;
      return inline_ + used_ - bytes;
    }
    void* block = malloc(bytes + 2 * kLine);
    if (!block) return nullptr;
    *static_cast<void**>(block) = blocks_;
    blocks_ = block;
    prefer_huge_pages(block, bytes);
    return reinterpret_cast<void*>((uintptr_t(block) + 2 * kLine - 1) / kLine * kLine);
  }

 private:
  static constexpr i64 kLine = 64, kInline = 16 << 10;

  alignas(kLine) char inline_[kInline];
  i64 used_ = 0;
  void* blocks_ = nullptr;
};

}  // namespace jf
