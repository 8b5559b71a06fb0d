// Counts what each operation on the stream would cost a device.
//
// The lanes of a warp run one after another here. So a request is taken to be the n-th access from
// one code address by each of its lanes, since the whole warp last met.
#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr uintptr_t kSectorBytes = 32, kWidestAccess = 16, kBanks = 32, kBankBytes = 4;

struct Thread {
  uint64_t loads = 0, meetings = 0;
  std::unordered_map<const void*, uint64_t> turns;  // by code address
};

using Request = std::tuple<unsigned, uint64_t, const void*, uint64_t, bool>;

// The words of shared memory that one or more lanes ask for at once. A bank serves one at a time.
struct Words {
  std::set<uintptr_t> words;

  void add(const void* at, size_t bytes) {
    for (uintptr_t word = uintptr_t(at) / kBankBytes; word * kBankBytes < uintptr_t(at) + bytes;
         ++word)
      words.insert(word);
  }

  uint64_t conflicts() const {
    uint64_t wavefronts[kBanks] = {};
    for (const uintptr_t word : words) ++wavefronts[word % kBanks];
    return *std::max_element(wavefronts, wavefronts + kBanks) - 1;
  }
};

// A request for shared memory is served 128 bytes at a time: by whole, half or quarter warps.
using Phase = std::pair<Request, unsigned>;

struct Block {
  std::unordered_map<unsigned, Thread> threads;
  std::map<Request, std::set<uintptr_t>> sectors;
  std::map<Phase, Words> accesses, copies;
};

thread_local Cost launched;
thread_local Block block;

Request next_request(const void* code, bool stores) {
  Thread& thread = block.threads[running->thread];
  return {running->thread / kWarp, thread.meetings, code, thread.turns[code]++, stores};
}

Phase phase_of(const Request& request, size_t bytes) {
  const unsigned lanes = bytes > 8 ? 8 : bytes > 4 ? 16 : 32;
  return {request, running->thread % kWarp / lanes};
}

void add_global(const Request& request, uintptr_t first, size_t bytes) {
  const bool stores = std::get<bool>(request);
  block.sectors[request].insert({first / kSectorBytes, (first + bytes - 1) / kSectorBytes});
  ++(stores ? launched.stores : launched.loads).lanes;
  block.threads[running->thread].loads += !stores;
}

std::mutex mutex;
std::vector<Cost> costs;

}  // namespace

void begin_costs(const void* kernel, uint64_t blocks, size_t parameter_bytes) {
  launched = {uintptr_t(kernel), 1, blocks, parameter_bytes};
}

void count_access(const void* at, size_t bytes, bool stores, const void* code) {
  for (size_t done = 0; done < bytes; done += kWidestAccess)
    add_global(next_request(code, stores), uintptr_t(at) + done,
               std::min(bytes - done, kWidestAccess));
}

void count_shared_access(const void* at, size_t bytes, bool stores, const void* code) {
  for (size_t done = 0; done < bytes; done += kWidestAccess) {
    const size_t width = std::min(bytes - done, kWidestAccess);
    block.accesses[phase_of(next_request(code, stores), width)].add(
        static_cast<const char*>(at) + done, width);
  }
}

void count_copy(const void* to, const void* from, const void* code) {
  const Request request = next_request(code, false);
  if (from) add_global(request, uintptr_t(from), kWidestAccess);
  block.copies[phase_of(request, kWidestAccess)].add(to, kWidestAccess);
}

void count_matrix_load(const void* const (&rows)[8]) {
  Words asked;
  for (const void* row : rows) asked.add(row, kWidestAccess);
  launched.matrix_conflicts += asked.conflicts();
}

void count_multiply() { ++launched.multiplies; }

void count_meeting() {
  Thread& thread = block.threads[running->thread];
  ++thread.meetings;
  thread.turns.clear();
}

void count_requests() {
  for (const auto& [request, sectors] : block.sectors) {
    Traffic& traffic = std::get<bool>(request) ? launched.stores : launched.loads;
    ++traffic.requests;
    traffic.sectors += sectors.size();
  }
  for (const auto& [phase, asked] : block.accesses) launched.shared_conflicts += asked.conflicts();
  for (const auto& [phase, asked] : block.copies) launched.copy_conflicts += asked.conflicts();
  block.sectors.clear(), block.accesses.clear(), block.copies.clear();
}

void end_block_costs(unsigned threads) {
  count_requests();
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
