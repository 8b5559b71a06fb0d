// cp.async. A copy is made as late as a device may make it: when its thread waits for it.
#include <string.h>

#include <vector>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr size_t kBytes = 16;

struct Copy {
  void* to;
  const void* from;  // null for zeros
  uint64_t group;
};

struct Queue {
  std::vector<Copy> copies;
  uint64_t groups = 0;  // how many are committed, which is the number of the open one
};

thread_local std::vector<Queue> queues;  // by thread

}  // namespace

void begin_copies(unsigned threads) {
  if (queues.size() < threads) queues.resize(threads);
  for (unsigned thread = 0; thread < threads; ++thread) queues[thread].copies.clear();
}

void require_no_copies() {
  if (!queues[running->thread].copies.empty())
    abandon("a thread that ends with a copy that has not been waited for");
}

void copy_async(void* to, const void* from, bool reads) {
  require_sm80("cp.async");
  if ((uintptr_t(to) | uintptr_t(from)) % kBytes)
    abandon("a misaligned %s of a copy", uintptr_t(to) % kBytes ? "destination" : "source");
  if (reads && !check_global_access(from, kBytes, Access::Read, JF_CALLER))
    abandon("a copy whose source is out of bounds, or not in global memory");
  begin_shared_copy(to);
  memset(to, kNanPoison, kBytes);
  if (running->counting) count_copy(to, reads ? from : nullptr, JF_CALLER);
  Queue& queue = queues[running->thread];
  queue.copies.push_back({to, reads ? from : nullptr, queue.groups});
}

void commit_copies() { ++queues[running->thread].groups; }

void wait_for_copies(unsigned pending_groups) {
  Queue& queue = queues[running->thread];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group + pending_groups < queue.groups; ++copy) {
    end_shared_copy(copy->to);
    if (copy->from) {
      check_global_access(copy->from, kBytes, Access::Read, nullptr);
      memcpy(copy->to, copy->from, kBytes);
    } else {
      memset(copy->to, 0, kBytes);
    }
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace emulator
