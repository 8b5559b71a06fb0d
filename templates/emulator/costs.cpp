// Counts what each operation on the stream would cost a device.
//
// The lanes of a warp run one after another here. So a request is taken to be the n-th access from
// one code address by each of its lanes, since the whole warp last met.
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr uintptr_t kSectorBytes = 32, kWidestAccess = 16;

struct Thread {
  uint64_t loads = 0, meetings = 0;
  std::unordered_map<const void*, uint64_t> turns;  // by code address
};

using Request = std::tuple<unsigned, uint64_t, const void*, uint64_t, bool>;

struct Block {
  std::unordered_map<unsigned, Thread> threads;
  std::map<Request, std::set<uintptr_t>> sectors;
};

thread_local Cost launched;
thread_local Block block;

std::mutex mutex;
std::vector<Cost> costs;

}  // namespace

void begin_costs(const void* kernel, uint64_t blocks, size_t parameter_bytes) {
  launched = {uintptr_t(kernel), 1, blocks, parameter_bytes};
}

void count_access(const void* at, size_t bytes, bool stores, const void* code) {
  Thread& thread = block.threads[running->thread];
  for (uintptr_t first = uintptr_t(at), end = first + bytes; first < end; first += kWidestAccess) {
    const Request request{running->thread / 32, thread.meetings, code, thread.turns[code]++, stores};
    std::set<uintptr_t>& sectors = block.sectors[request];
    sectors.insert({first / kSectorBytes, (std::min(first + kWidestAccess, end) - 1) / kSectorBytes});
    ++(stores ? launched.stores : launched.loads).lanes;
    thread.loads += !stores;
  }
}

void count_meeting() {
  Thread& thread = block.threads[running->thread];
  ++thread.meetings;
  thread.turns.clear();
}

void end_block_costs(unsigned threads) {
  for (const auto& [request, sectors] : block.sectors) {
    Traffic& traffic = std::get<bool>(request) ? launched.stores : launched.loads;
    ++traffic.requests;
    traffic.sectors += sectors.size();
  }
  for (const auto& [number, thread] : block.threads) {
    launched.busiest = std::max(launched.busiest, thread.loads);
  }
  launched.threads += threads;
  block = {};
}

void end_costs() { add_operations(launched); }

void add_operations(const Cost& cost) {
  Controls& controls = *jagforge_emulator_controls();
  __atomic_add_fetch(&controls.launches, cost.operations, __ATOMIC_RELAXED);
  const std::lock_guard lock(mutex);
  if (controls.counting) costs.push_back(cost);
}

bool jagforge_emulator_take_cost(Cost* cost) {
  const std::lock_guard lock(mutex);
  if (costs.empty()) return false;
  *cost = costs.front();
  costs.erase(costs.begin());
  return true;
}

}  // namespace emulator
