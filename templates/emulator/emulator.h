// What the emulator's library offers to code that is built against emulator/cuda.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

namespace emulator {

struct Index {
  unsigned x, y, z;
};

// Launches do nothing once a kernel has stopped the device. The host learns of that at its next
// wait, and from then on every call of the runtime fails.
enum Stop : uint64_t { kRunning, kStopped, kKnownStopped };

// Python changes and reads these through jagforge.emulator.
struct Controls {
  uint64_t seed;
  uint64_t small_device;
  uint64_t defer_errors;
  uint64_t lagging;
  uint64_t capturing;
  uint64_t old_driver;
  uint64_t old_device;
  uint64_t failing_call;
  uint64_t stopped;  // a Stop
  uint64_t counting;
  uint64_t launches;
  uint64_t waits;
  uint64_t device_switches;
};

extern "C" Controls* jagforge_emulator_controls();

// Loads from global memory, or stores and atomics on it.
struct Traffic {
  uint64_t lanes, requests, sectors;
};

// Of a kernel, or of the runtime's or CUB's own work, for which only `operations` is counted.
struct Cost {
  static constexpr uint64_t kFill = 0, kSort = 1;

  uint64_t kernel;  // its address, or one of the above
  uint64_t operations, blocks, parameter_bytes, threads;
  uint64_t busiest;  // the loads of the thread that has most
  Traffic loads, stores;
  uint64_t multiplies;  // mma instructions, each of a warp
  // The wavefronts that bank conflicts add: to ldmatrix, to cp.async, and to loads and stores.
  uint64_t matrix_conflicts, copy_conflicts, shared_conflicts;
};

// Takes the oldest of those that `counting` has kept. False if there is none.
extern "C" bool jagforge_emulator_take_cost(Cost* cost);

struct Limits {
  int processors, threads_per_processor;
  unsigned grid_x;
  int driver_version;
  size_t parameter_bytes;
  int architecture;
  size_t shared_bytes;  // the most that a kernel may ask for, for each block
};

Limits limits();

// A kernel's limit on dynamic shared memory, and how many of its blocks fit on one processor.
void allow_shared(const void* kernel, int bytes);
size_t allowed_shared(const void* kernel);
int resident_blocks(const void* kernel, size_t shared_bytes);

// Faults. The first one stays until it is taken, as the runtime's last error does.

[[gnu::format(printf, 1, 2)]] void report(const char* format, ...);
bool take_fault();

// Ends a call of the runtime. True if there is a fault, which stays.
bool call_fails();

const char* fault_text();

// Memory

enum class Memory { Input, Mutable, Fresh };
enum class Access { Read, Write, Atomic };

void adopt(void* data, size_t bytes, Memory kind);
void release_all();
void* allocate_mapped(size_t bytes);
bool declare_variable(void* data, size_t bytes);  // one in device memory; always true

// What the host sees of a word in mapped memory.
uint64_t seen_by_host(const void* at);

// Kernels

// `run(parameters)` is one thread of the kernel.
void launch(const void* kernel, Index grid, Index block, size_t shared_bytes,
            void (*run)(const void*), const void* parameters, size_t bytes);

// Ends the launch, as a failed assert() does.
[[noreturn]] void stop(const char* text);

Index thread_index();
Index block_index();
Index block_size();
Index grid_size();

// The block's variable that is declared at `site`.
void* shared(const void* site, size_t bytes);
char* dynamic_shared();
unsigned shared_offset(const void* at);

struct Site {
  const char* file;
  int line;
};

void let_others_run();
void sync_block(Site site);
void fence();
inline unsigned lanes(unsigned mask = ~0u) { return mask; }
void sync_warp(unsigned mask, Site site);

// Each waits until all lanes of the mask have brought a value.
uint64_t value_of_lane(unsigned mask, Site site, uint64_t value, unsigned lane);
unsigned lanes_that_bring(unsigned mask, Site site, uint64_t value, uint64_t wanted);

enum class Operation { Load, Store, Add, Min, Or, Exchange, CompareAndSwap };
uint64_t atomic(Operation operation, const void* at, size_t bytes, uint64_t value,
                uint64_t expected = 0);

void copy_vector(void* to, const void* from);

// What emulator/instructions.h is made of

void multiply(Site site, bool halves, float* sums, const unsigned* a, uint64_t b);
void load_matrices(Site site, bool transposed, int count, unsigned* to, const void* row);
void copy_async(void* to, const void* from, bool reads);
void commit_copies();
void wait_for_copies(unsigned pending_groups);

// Stand-ins for the runtime's and CUB's own device work

void fill(void* data, int byte, size_t bytes);
void copy_to_host(void* to, const void* from, size_t bytes);
void wait();
void sort_pairs(void* scratch, size_t scratch_bytes, const uint64_t* keys, uint64_t* sorted_keys,
                const uint64_t* values, uint64_t* sorted_values, size_t count, int first_bit,
                int last_bit);

}  // namespace emulator

#pragma GCC visibility pop
