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
