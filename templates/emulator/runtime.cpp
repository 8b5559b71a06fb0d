// The device as the host sees it: its limits, its errors, and the work that is not a kernel of
// ours.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "emulator/state.h"

namespace emulator {
namespace {

uint64_t from_environment(const char* name) {
  const char* text = getenv(name);
  return text ? strtoull(text, nullptr, 10) : 0;
}

Controls controls{from_environment("JAGFORGE_EMULATOR_SEED"),
                  from_environment("JAGFORGE_EMULATOR_SMALL"),
                  from_environment("JAGFORGE_EMULATOR_DEFER")};

thread_local char fault[512];
thread_local bool has_fault = false;

std::mutex allowances_mutex;
std::map<const void*, size_t> allowances;  // of dynamic shared memory, by kernel

std::optional<size_t> allowance(const void* kernel) {
  const std::lock_guard lock(allowances_mutex);
  const auto found = allowances.find(kernel);
  return found == allowances.end() ? std::nullopt : std::optional(found->second);
}

bool is_known_stopped() { return controls.stopped == kKnownStopped; }

bool on_device(const char* what, const void* at, size_t bytes, Access access) {
  if (controls.stopped) return false;
  const bool inside = is_device_memory(at, bytes, access);
  if (!inside) report("%s goes out of bounds, or is given host memory or an input to write", what);
  return inside;
}

template <class T>
T apply(Operation operation, T* at, T value, T expected) {
  T old = __atomic_load_n(at, __ATOMIC_SEQ_CST);
  for (;;) {  // host threads share device variables, so this is atomic in earnest
    if (operation == Operation::Load || (operation == Operation::CompareAndSwap && old != expected))
      return old;
    const T next = operation == Operation::Add   ? old + value
                   : operation == Operation::Min ? std::min(old, value)
                   : operation == Operation::Or  ? old | value
                                                 : value;
    if (__atomic_compare_exchange_n(at, &old, next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
      return old;
  }
}

}  // namespace

Controls* jagforge_emulator_controls() { return &controls; }

// An H100, or a device on which a few thousand items already need grid-stride loops.
Limits limits() {
  const int driver = controls.old_driver ? 12000 : 13000;
  const size_t parameters = controls.old_driver ? 4096 : 32764;
  const int architecture = controls.old_device ? 75 : 90;
  const size_t shared = controls.old_device     ? 64 << 10
                        : controls.small_device ? 99 << 10
                                                : kMostSharedBytes;
  return controls.small_device
             ? Limits{1, 256, 2, driver, parameters, architecture, shared}
             : Limits{132, 2048, 0x7fffffff, driver, parameters, architecture, shared};
}

void allow_shared(const void* kernel, int bytes) {
  if (bytes < 0 || size_t(bytes) > limits().shared_bytes)
    return report("a request for too much shared memory (%d bytes)", bytes);
  const std::lock_guard lock(allowances_mutex);
  allowances[kernel] = bytes;
}

size_t allowed_shared(const void* kernel) {
  return std::min(allowance(kernel).value_or(kPlainSharedBytes), limits().shared_bytes);
}

// A kernel's variables show only as it runs, so they are held to the room that is left.
std::optional<SharedSizes> shared_sizes(const void* kernel, size_t dynamic) {
  const size_t allowed = allowed_shared(kernel);
  if (dynamic > allowed) return std::nullopt;
  const size_t left = allowance(kernel) ? limits().shared_bytes - allowed : allowed - dynamic;
  return SharedSizes{dynamic, std::min(left, kPlainSharedBytes)};
}

// The system keeps 1 KiB for each block. Registers are taken to allow three.
int resident_blocks(const void* kernel, size_t shared_bytes) {
  if (shared_bytes > allowed_shared(kernel)) return 0;
  return std::min<size_t>((limits().shared_bytes + 1024) / (shared_bytes + 1024), 3);
}

void wait() {
  if (controls.capturing) report("a wait during a graph capture");
  __atomic_add_fetch(&controls.waits, 1, __ATOMIC_RELAXED);
  show_mapped_to_host();
  if (controls.stopped) controls.stopped = kKnownStopped;
}

void report(const char* format, ...) {
  if (std::exchange(has_fault, true)) return;
  const int length = snprintf(fault, sizeof(fault), "the emulator found ");
  va_list values;
  va_start(values, format);
  vsnprintf(fault + length, sizeof(fault) - length, format, values);
  va_end(values);
}

bool call_fails() {
  if (controls.failing_call && --controls.failing_call == 0) report("the call that was to fail");
  return has_fault || is_known_stopped();
}

bool take_fault() { return std::exchange(has_fault, false) || is_known_stopped(); }
const char* fault_text() { return is_known_stopped() ? "device-side assert triggered" : fault; }

uint64_t atomic(Operation operation, const void* at, size_t bytes, uint64_t value,
                uint64_t expected) {
  touch(at, bytes, bytes, Access::Atomic, nullptr);
  if (running->counting) count_access(at, bytes, operation != Operation::Load, JF_CALLER);
  if (operation != Operation::Load && operation != Operation::Store &&
      !is_device_memory(at, bytes, Access::Atomic) && is_mapped(at, bytes)) {
    abandon("an atomic on mapped host memory, for which the host's own accesses do not wait");
  }
  void* const target = const_cast<void*>(at);
  if (bytes == 4)
    return apply<uint32_t>(operation, static_cast<uint32_t*>(target), value, expected);
  return apply<uint64_t>(operation, static_cast<uint64_t*>(target), value, expected);
}

void copy_vector(void* to, const void* from) {
  touch(from, 16, 16, Access::Read, JF_CALLER);
  touch(to, 16, 16, Access::Write, JF_CALLER);
  char moved[16];
  memcpy(to, memcpy(moved, from, 16), 16);
}

void fill(void* data, int byte, size_t bytes) {
  add_operations({Cost::kFill, 1});
  if (on_device("a memset", data, bytes, Access::Write)) memset(data, byte, bytes);
}

void copy_to_host(void* to, const void* from, size_t bytes) {
  touch(to, bytes, 1, Access::Write, JF_CALLER);
  if (on_device("a copy to the host", from, bytes, Access::Read)) memcpy(to, from, bytes);
}

// CUB sorts one tile in one launch. For more it clears two tables, makes a histogram and scans it,
// and then has a memset and a launch for each eight bits.
void sort_pairs(void* scratch, size_t scratch_bytes, const uint64_t* keys, uint64_t* sorted_keys,
                const uint64_t* values, uint64_t* sorted_values, size_t count, int first_bit,
                int last_bit) {
  constexpr size_t kTile = 2304;
  const uint64_t passes = (last_bit - first_bit + 7) / 8;
  add_operations({Cost::kSort, count <= kTile ? 1 : 4 + 2 * passes});
  const size_t bytes = count * sizeof(uint64_t);
  if (!on_device("a sort", scratch, scratch_bytes, Access::Write) ||
      !on_device("a sort", keys, bytes, Access::Read) ||
      !on_device("a sort", values, bytes, Access::Read) ||
      !on_device("a sort", sorted_keys, bytes, Access::Write) ||
      !on_device("a sort", sorted_values, bytes, Access::Write)) {
    return;
  }
  // A key of 64 bits may be any number.
  const auto is_fresh = [](uint64_t word) { return word == ~uint64_t{0} / 0xff * kPoison; };
  if (std::any_of(values, values + count, is_fresh) ||
      (last_bit < 64 && std::any_of(keys, keys + count, is_fresh))) {
    return report("a sort of memory that nothing has written");
  }
  memset(scratch, kPoison, scratch_bytes);
  const auto digits = [&](size_t at) {
    return keys[at] << (64 - last_bit) >> (64 - last_bit + first_bit);
  };
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return digits(a) < digits(b); });
  for (size_t at = 0; at < count; ++at) {
    sorted_keys[at] = keys[order[at]];
    sorted_values[at] = values[order[at]];
  }
}

}  // namespace emulator
