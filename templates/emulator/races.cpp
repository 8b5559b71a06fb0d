// The histories of the bytes of global memory that a launch has touched.
#include <string.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "emulator/history.h"

namespace emulator {
namespace {

constexpr size_t kPage = 128;

thread_local std::unordered_map<uintptr_t, std::array<History, kPage>> pages;

}  // namespace

// `clear` would keep the buckets of the largest launch, and go over them after each later one.
void forget_accesses() { pages = decltype(pages)(); }

// The bytes of a number nearly always have one history, and then the first stands for the others.
void check_for_race(const void* at, size_t bytes, Access access, uint32_t settled) {
  for (uintptr_t byte = uintptr_t(at), end = byte + bytes; byte < end;) {
    History* const first = &pages[byte / kPage][byte % kPage];
    const size_t in_page = std::min(end - byte, kPage - byte % kPage);
    for (History* own = first; settled && own < first + in_page; ++own) {
      if (Record& read = own->latest[int(Access::Read)]; read.time < settled) read = {};
    }
    const bool alike = !memcmp(first, first + 1, (in_page - 1) * sizeof(History));
    first->add(access, "global");
    for (History* next = first + 1; next < first + in_page; ++next) {
      if (alike) {
        next->latest[int(access)] = first->latest[int(access)];
      } else {
        next->add(access, "global");
      }
    }
    byte += in_page;
  }
}

}  // namespace emulator
