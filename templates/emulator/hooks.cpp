// With -fsanitize=thread the compiler calls these before each access. They take the place of
// ThreadSanitizer's own, so the emulator sees every load and store of the unchanged source.
#include <string.h>

#include "emulator/state.h"

using emulator::Access;
using emulator::touch;

#pragma GCC visibility push(default)
extern "C" {

// A 16-byte struct needs only the alignment of its members; uint4 checks its own.
#define JF_HOOKS(bytes, alignment)                                                   \
  void __tsan_read##bytes(void* at) { touch(at, bytes, alignment, Access::Read); }   \
  void __tsan_write##bytes(void* at) { touch(at, bytes, alignment, Access::Write); } \
  void __tsan_unaligned_read##bytes(void* at) { touch(at, bytes, 1, Access::Read); } \
  void __tsan_unaligned_write##bytes(void* at) { touch(at, bytes, 1, Access::Write); }
JF_HOOKS(1, 1)
JF_HOOKS(2, 2)
JF_HOOKS(4, 4)
JF_HOOKS(8, 8)
JF_HOOKS(16, 8)

void __tsan_read_range(void* at, size_t bytes) { touch(at, bytes, 1, Access::Read); }
void __tsan_write_range(void* at, size_t bytes) { touch(at, bytes, 1, Access::Write); }

// The linker sends calls of the C library's functions here; clang names the second set itself.
void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  touch(from, bytes, 1, Access::Read);
  touch(to, bytes, 1, Access::Write);
  return memmove(to, from, bytes);
}
void* __wrap_memset(void* to, int byte, size_t bytes) {
  touch(to, bytes, 1, Access::Write);
  return memset(to, byte, bytes);
}
void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  return __wrap_memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  return __wrap_memmove(to, from, bytes);
}
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  return __wrap_memmove(to, from, bytes);
}
void* __tsan_memset(void* to, int byte, size_t bytes) { return __wrap_memset(to, byte, bytes); }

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
