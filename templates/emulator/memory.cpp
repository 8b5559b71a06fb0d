// Knows which memory is the device's, and judges every access by who makes it.
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr size_t kRecentRegions = 64;
constexpr size_t kLargestWatched = 64 << 20;  // the history of a byte takes 24 more

struct Region {
  const char *begin = nullptr, *end = nullptr;
  bool writable, is_mutable = false = false;

  bool holds(const char* at, size_t bytes) const {
    return at >= begin && at < end && bytes <= size_t(end - at);
  }
};

struct Device {
  std::map<const char*, Region> regions;  // by their ends; they do not overlap
  Region recent[kRecentRegions];          // by a hash of the instruction that found each

  // An instruction nearly always goes to the region that it went to before.
  const Region* find(const char* at, size_t bytes, const void* code = nullptr) {
    Region& cached = recent[(uintptr_t(code) * 0x9e3779b97f4a7c15 >> 32) % kRecentRegions];
    if (cached.holds(at, bytes)) return &cached;
    const auto found = regions.upper_bound(at);
    if (found == regions.end() || !found->second.holds(at, bytes)) return nullptr;
    return &(cached = found->second);
  }
};

// Most accesses are the host's, outside any call: they test this pointer and nothing else.
thread_local Device* in_use __attribute__((tls_model("initial-exec"))) = nullptr;

Device& device() {
  thread_local const auto instance = std::make_unique<Device>();
  return *(in_use = instance.get());
}

// Memory that outlasts a call, and that the kernels of all host threads share.
struct Lasting : Region {
  bool on_host;
  std::vector<char> at_last_wait;
};

std::mutex lasting_mutex;
std::list<Lasting>& lasting = *new std::list<Lasting>;

const Lasting* find_lasting(const void* at, size_t bytes) {
  const std::lock_guard lock(lasting_mutex);
  for (const Lasting& region : lasting) {
    if (region.holds(static_cast<const char*>(at), bytes)) return &region;
  }
  return nullptr;
}

void add_lasting(void* data, size_t bytes, bool on_host) {
  const char* const begin = static_cast<char*>(data);
  const std::lock_guard lock(lasting_mutex);
  lasting.push_back({{begin, begin + bytes, true}, on_host, std::vector<char>(bytes)});
}

void touch_from_host(const char* at, size_t bytes, Access access) {
  const auto found = in_use->regions.upper_bound(at);
  if (found != in_use->regions.end() && found->second.begin < at + bytes) {
    report("a %s of device memory by the host", verb(access));
  }
}

}  // namespace

void adopt(void* data, size_t bytes, Memory kind) {
  if (bytes == 0) return;
  Region region{static_cast<char*>(data), static_cast<char*>(data) + bytes, kind != Memory::Input,
                kind == Memory::Mutable};
  if (kind == Memory::Fresh) memset(data, kPoison, std::min(bytes, kLargestWatched));
  // Inputs may be views of one another.
  auto& regions = device().regions;
  for (auto at = regions.upper_bound(region.begin);
       at != regions.end() && at->second.begin < region.end;) {
    region.begin = std::min(region.begin, at->second.begin);
    region.end = std::max(region.end, at->second.end);
    at = regions.erase(at);
  }
  regions[region.end] = region;
}

void release_all() {
  device().regions.clear();
  std::fill_n(device().recent, kRecentRegions, Region{});
  in_use = nullptr;
}

void* allocate_mapped(size_t bytes) {
  void* const data = memset(malloc(bytes), kPoison, bytes);
  add_lasting(data, bytes, true);
  return data;
}

bool declare_variable(void* data, size_t bytes) { return add_lasting(data, bytes, false), true; }

bool is_mapped(const void* at, size_t bytes) {
  const Lasting* region = find_lasting(at, bytes);
  return region && region->on_host;
}

void show_mapped_to_host() {
  if (!jagforge_emulator_controls()->lagging) return;
  const std::lock_guard lock(lasting_mutex);
  for (Lasting& region : lasting) region.at_last_wait.assign(region.begin, region.end);
}

uint64_t seen_by_host(const void* at) {
  uint64_t word = __atomic_load_n(static_cast<const uint64_t*>(at), __ATOMIC_ACQUIRE);
  if (jagforge_emulator_controls()->lagging) {
    const Lasting& region = *find_lasting(at, sizeof(word));
    const std::lock_guard lock(lasting_mutex);
    memcpy(&word, &region.at_last_wait[static_cast<const char*>(at) - region.begin], sizeof(word));
  }
  return word;
}

void begin_global_memory() { device(); }

bool is_device_memory(const void* at, size_t bytes, Access access) {
  const Region* region = device().find(static_cast<const char*>(at), bytes);
  return bytes == 0 || (region && (access == Access::Read || region->writable));
}

bool check_global_access(const void* at, size_t bytes, Access access, const void* code) {
  const Region* region = in_use->find(static_cast<const char*>(at), bytes, code);
  if (!region) return false;
  if (!region->writable && access != Access::Read) abandon("a write to an input");
  if (region->writable && size_t(region->end - region->begin) <= kLargestWatched) {
    // The phases of a long bag read what its last one updates, and only fences order those.
    check_for_race(at, bytes, access, region->is_mutable ? running->fenced : 0);
  }
  return true;
}

void check_access(const char* at, size_t bytes, size_t alignment, Access access, const void* code) {
  if (!in_use || bytes == 0) return;
  if (!running) return touch_from_host(at, bytes, access);
  if (uintptr_t(at) & (alignment - 1)) abandon("a misaligned %s of %zu bytes", verb(access), bytes);
  if (check_shared_access(at, bytes, access)) {
    if (running->counting && code) count_shared_access(at, bytes, access != Access::Read, code);
  } else if (check_global_access(at, bytes, access, code)) {
    if (running->counting && code) count_access(at, bytes, access != Access::Read, code);
  } else if (!find_lasting(at, bytes)) {
    abandon("a %s of %zu bytes out of bounds, or in host memory", verb(access), bytes);
  }
}

}  // namespace emulator
