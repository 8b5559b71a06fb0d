// Finds data races. Each byte remembers its latest read, write and atomic in this launch; a new
// access races with one of another kind, or with a write, unless a barrier lies between the two.
#include <string.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr size_t kPage = 128;

// One record can stand for unordered accesses by several lanes of a warp, or by several warps.
enum class Who : uint16_t { Nobody, Thread, Warp, Block };

struct Record {
  uint32_t time;
  uint16_t thread;
  Who who;

  bool in_own_warp() const { return who != Who::Block && thread / 32 == running->thread / 32; }

  // Nothing orders two blocks of one launch.
  bool comes_before_now() const {
    if (who == Who::Nobody) return true;
    if (time < running->block_began) return false;
    if (time < running->block_synced || (who == Who::Thread && thread == running->thread))
      return true;
    return in_own_warp() && time < running->warp_synced;
  }

  void add_now() {
    if (who != Who::Nobody && time < running->block_began) return;
    who = comes_before_now() ? Who::Thread : in_own_warp() ? Who::Warp : Who::Block;
    time = running->now;
    thread = running->thread;
  }
};

using History = std::array<Record, 3>;  // by Access

thread_local std::unordered_map<uintptr_t, std::array<History, kPage>> pages;

void check_byte(History& history, Access access, const char* where) {
  static const char* const kNames[] = {"a read", "a write", "an atomic"};
  for (int kind = 0; kind < 3; ++kind) {
    const Record& earlier = history[kind];
    if ((kind == int(access) && access != Access::Write) || earlier.comes_before_now()) continue;
    abandon("a data race in %s memory: nothing orders %s after %s by %s", where,
            kNames[int(access)], kNames[kind],
            earlier.time < running->block_began ? "another block" : "another thread");
  }
  history[int(access)].add_now();
}

}  // namespace

// `clear` would keep the buckets of the largest launch, and go over them after each later one.
void forget_accesses() { pages = decltype(pages)(); }

void forget_accesses(const void* at, size_t bytes) {
  for (uintptr_t page = uintptr_t(at) / kPage; page * kPage < uintptr_t(at) + bytes; ++page)
    pages.erase(page);
}

// The bytes of a number nearly always have one history, and then the first stands for the others.
void check_for_race(const void* at, size_t bytes, Access access, const char* where) {
  for (uintptr_t byte = uintptr_t(at), end = byte + bytes; byte < end;) {
    History* const first = &pages[byte / kPage][byte % kPage];
    const size_t in_page = std::min(end - byte, kPage - byte % kPage);
    const bool alike = !memcmp(first, first + 1, (in_page - 1) * sizeof(History));
    check_byte(*first, access, where);
    for (History* next = first + 1; next < first + in_page; ++next) {
      if (alike) {
        (*next)[int(access)] = (*first)[int(access)];
      } else {
        check_byte(*next, access, where);
      }
    }
    byte += in_page;
  }
}

}  // namespace emulator
