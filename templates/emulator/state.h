// What the emulator's own files share. Each host thread has a device to itself.
#pragma once

#include <optional>

#include "emulator/emulator.h"

#define JF_CALLER __builtin_return_address(0)

namespace emulator {

constexpr int kPoison = 0xa5;     // a negative index, and a float that is neither 0 nor NaN
constexpr int kNanPoison = 0xff;  // a NaN in every format, which a product with 0 does not hide

constexpr unsigned kWarp = 32;

// A block's shared memory: what any kernel may have, and what one may ask an H100 for.
constexpr size_t kPlainSharedBytes = 48 << 10, kMostSharedBytes = 227 << 10;

inline const char* verb(Access access) { return access == Access::Read ? "read" : "write"; }

// The thread of a kernel that is running. Time advances at every barrier.
struct Running {
  unsigned thread;
  uint32_t now;
  uint32_t block_began, block_synced, fenced;
  const uint32_t* run_synced;  // when the 2^n lanes around it last met, for each n up to 5
  const char *stack, *stack_end;
  const char *parameters, *parameters_end;
  bool counting, old_device;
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

inline void require_sm80(const char* instruction) {
  if (running->old_device) abandon("%s in a kernel for a device before sm_80", instruction);
}

// copies.cpp
void begin_copies(unsigned threads);
void require_no_copies();

// costs.cpp
void begin_costs(const void* kernel, uint64_t blocks, size_t parameter_bytes);
void count_access(const void* at, size_t bytes, bool stores, const void* code);
void count_shared_access(const void* at, size_t bytes, bool stores, const void* code);
void count_copy(const void* to, const void* from, const void* code);
void count_matrix_load(const void* const (&rows)[8]);
void count_multiply();
void count_meeting();
void count_requests();  // when the whole block has met, so that no lane will join one
void end_block_costs(unsigned threads);
void end_costs();
void add_operations(const Cost& cost);

// memory.cpp
void begin_global_memory();
void show_mapped_to_host();
bool is_mapped(const void* at, size_t bytes);
bool is_device_memory(const void* at, size_t bytes, Access access);
// False if the bytes are not all in one allocation. `code` only makes the search quicker.
bool check_global_access(const void* at, size_t bytes, Access access, const void* code);

// races.cpp
void forget_accesses();
// Reads before the time `settled` count as over.
void check_for_race(const void* at, size_t bytes, Access access, uint32_t settled);

// runtime.cpp
struct SharedSizes {
  size_t dynamic, for_variables;
};

// Those of a launch that asks for `dynamic` bytes. Empty if the kernel may not have so many.
std::optional<SharedSizes> shared_sizes(const void* kernel, size_t dynamic);

// scheduler.cpp

// Waits for the whole warp, whose lanes must agree on the `variant` of the instruction. The last
// lane to come calls `act` with the operands of each. As on a device, this orders no accesses.
void act_as_warp(Site site, int variant, const void* operands, void (*act)(const void* const*));

// shared.cpp
void begin_shared(SharedSizes sizes);
// False if the bytes are not all in one variable, or in the dynamic part.
bool check_shared_access(const void* at, size_t bytes, Access access);
void check_matrix_row(const void* at, unsigned lane);
// Between these, nothing may touch the 16 bytes.
void begin_shared_copy(const void* to);
void end_shared_copy(const void* to);

}  // namespace emulator
