// What the emulator's own files share. Each host thread has a device to itself.
#pragma once

#include "emulator/emulator.h"

#define JF_CALLER __builtin_return_address(0)

namespace emulator {

constexpr int kPoison = 0xa5;  // a negative index, and a float that is neither 0 nor NaN

// The thread of a kernel that is running. Time advances at every barrier.
struct Running {
  unsigned thread;
  uint32_t now;
  uint32_t block_began, block_synced, warp_synced;
  const char *stack, *stack_end;
  const char *parameters, *parameters_end;
  bool counting;
};

// Null while the host's code runs.
extern thread_local const Running* running __attribute__((tls_model("initial-exec")));

// Whether the running thread may make this access with no further check, as it may most: one on
// its own stack, or a read of the kernel's parameters.
inline bool is_private(const void* address, size_t bytes, Access access) {
  const char* const at = static_cast<const char*>(address);
  const auto within = [&](const char* begin, const char* end) {
    return at >= begin && at < end && bytes <= size_t(end - at);
  };
  return within(running->stack, running->stack_end) ||
         (access == Access::Read && within(running->parameters, running->parameters_end));
}

// `touch`, for an access that is not private.
void check_access(const char* at, size_t bytes, size_t alignment, Access access, const void* code);

// Checks one access by a kernel's thread or by the host. A kernel does not return from a bad one.
// It is counted as a cost of the instruction at `code`, unless that is null.
[[gnu::always_inline]] inline void touch(const void* at, size_t bytes, size_t alignment,
                                         Access access, const void* code) {
  if (running && is_private(at, bytes, access)) return;
  check_access(static_cast<const char*>(at), bytes, alignment, access, code);
}

// Reports a fault of the running thread, and ends the launch.
[[noreturn, gnu::format(printf, 1, 2)]] void abandon(const char* format, ...);

// costs.cpp
void begin_costs(const void* kernel, uint64_t blocks, size_t parameter_bytes);
void count_access(const void* at, size_t bytes, bool stores, const void* code);
void count_meeting();
void end_block_costs(unsigned threads);
void end_costs();
void add_operations(const Cost& cost);

// memory.cpp
void begin_block_memory();
void show_mapped_to_host();
bool is_mapped(const void* at, size_t bytes);
bool is_device_memory(const void* at, size_t bytes, Access access);

// races.cpp
void forget_accesses();
void forget_accesses(const void* at, size_t bytes);
void check_for_race(const void* at, size_t bytes, Access access, const char* where);

}  // namespace emulator
