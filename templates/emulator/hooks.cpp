// With -fsanitize=thread the compiler calls these before each access. They take the place of
// ThreadSanitizer's own, so the emulator sees every load and store of the unchanged source.
#include <string.h>

#include "emulator/state.h"

using emulator::Access;

#define JF_TOUCH(at, bytes, alignment, access) \
  emulator::touch(at, bytes, alignment, Access::access, JF_CALLER)

#pragma GCC visibility push(default)
extern "C" {

// A 16-byte struct needs only the alignment of its members; uint4 checks its own.
#define JF_HOOKS(bytes, alignment)                                              \
  void __tsan_read##bytes(void* at) { JF_TOUCH(at, bytes, alignment, Read); }   \
  void __tsan_write##bytes(void* at) { JF_TOUCH(at, bytes, alignment, Write); } \
  void __tsan_unaligned_read##bytes(void* at) { JF_TOUCH(at, bytes, 1, Read); } \
  void __tsan_unaligned_write##bytes(void* at) { JF_TOUCH(at, bytes, 1, Write); }
JF_HOOKS(1, 1)
JF_HOOKS(2, 2)
JF_HOOKS(4, 4)
JF_HOOKS(8, 8)
JF_HOOKS(16, 8)

void __tsan_read_range(void* at, size_t bytes) { JF_TOUCH(at, bytes, 1, Read); }
void __tsan_write_range(void* at, size_t bytes) { JF_TOUCH(at, bytes, 1, Write); }

// The linker sends calls of the C library's functions here; clang names the second set itself.
#define JF_LIBRARY_HOOKS(prefix)                                    \
  void* prefix##memmove(void* to, const void* from, size_t bytes) { \
    JF_TOUCH(from, bytes, 1, Read);                                 \
    JF_TOUCH(to, bytes, 1, Write);                                  \
    return memmove(to, from, bytes);                                \
  }                                                                 \
  void* prefix##memset(void* to, int byte, size_t bytes) {          \
    JF_TOUCH(to, bytes, 1, Write);                                  \
    return memset(to, byte, bytes);                                 \
  }                                                                 \
  [[gnu::alias(#prefix "memmove")]] void* prefix##memcpy(void*, const void*, size_t);
JF_LIBRARY_HOOKS(__wrap_)
JF_LIBRARY_HOOKS(__tsan_)

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void**) {}
void __tsan_vptr_update(void**, void*) {}
void __tsan_ignore_thread_begin() {}
void __tsan_ignore_thread_end() {}

// The host code's own atomics, which the compiler replaces with these calls.
#define JF_ATOMIC_HOOKS(bits)                                                                     \
  uint##bits##_t __tsan_atomic##bits##_load(const uint##bits##_t* at, int) {                      \
    return __atomic_load_n(at, __ATOMIC_SEQ_CST);                                                 \
  }                                                                                               \
  void __tsan_atomic##bits##_store(uint##bits##_t* at, uint##bits##_t value, int) {               \
    __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                                                \
  }                                                                                               \
  uint##bits##_t __tsan_atomic##bits##_fetch_add(uint##bits##_t* at, uint##bits##_t value, int) { \
    return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST);                                       \
  }
JF_ATOMIC_HOOKS(8)
JF_ATOMIC_HOOKS(32)
JF_ATOMIC_HOOKS(64)

}  // extern "C"
#pragma GCC visibility pop
