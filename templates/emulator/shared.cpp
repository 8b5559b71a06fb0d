// A block's shared memory: where its variables and its dynamic part lie, and who has touched them.
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <memory>
#include <new>

#include "emulator/history.h"

namespace emulator {
namespace {

constexpr size_t kVariables = 64, kGap = 64, kUnit = 16;
constexpr size_t kDynamicBegin = kPlainSharedBytes + kVariables * (kGap + kUnit) + 1024;
constexpr size_t kAllBytes = kDynamicBegin + kMostSharedBytes;

// Sixteen bytes, in as few equal parts as tell their histories apart.
struct Unit {
  uint64_t block;  // the rest holds only for this one
  bool in_flight;
  uint8_t part_bits;  // a part has 2^this bytes
  History parts[kUnit];

  void add(unsigned first, unsigned end, Access access, Who by) {
    if (in_flight) {
      abandon("a %s of the destination of a copy that has not been waited for", verb(access));
    }
    for (; (first | end) & ((1 << part_bits) - 1); --part_bits) {
      for (int part = (2 * kUnit >> part_bits) - 1; part > 0; --part) parts[part] = parts[part / 2];
    }
    for (unsigned part = first >> part_bits; part < end >> part_bits; ++part)
      parts[part].add(access, "shared", by);
    // Whatever comes after this write comes after all that went before it.
    if (access == Access::Write && end - first == kUnit) part_bits = 4;
  }
};

struct Variable {
  const void* site;
  size_t begin, end;
};

// All zeros at first, so the pages of units that no block uses are never touched.
struct Shared {
  alignas(kUnit) char bytes[kAllBytes];
  Unit units[kAllBytes / kUnit];
  Variable variables[kVariables];
  size_t variable_count, variable_bytes;
  SharedSizes sizes;
  uint64_t block;

  size_t offset(const void* at) const { return uintptr_t(at) - uintptr_t(bytes); }

  bool holds(size_t at, size_t count) const {
    const auto within = [&](size_t begin, size_t end) {
      return at >= begin && at < end && count <= end - at;
    };
    if (at >= kDynamicBegin) return within(kDynamicBegin, kDynamicBegin + sizes.dynamic);
    return std::any_of(variables, variables + variable_count, [&](const Variable& variable) {
      return within(variable.begin, variable.end);
    });
  }

  Unit& unit(size_t at) {
    Unit& found = units[at / kUnit];
    if (found.block != block) {
      found.block = block, found.in_flight = false, found.part_bits = 4, found.parts[0] = {};
    }
    return found;
  }
};

thread_local Shared* memory __attribute__((tls_model("initial-exec"))) = nullptr;

}  // namespace

void begin_shared(SharedSizes sizes) {
  if (!memory) {
    thread_local const std::unique_ptr<void, void (*)(void*)> owner(calloc(1, sizeof(Shared)),
                                                                    free);
    if (!(memory = static_cast<Shared*>(owner.get()))) throw std::bad_alloc();
  }
  ++memory->block;
  memory->variable_count = memory->variable_bytes = 0;
  memory->sizes = sizes;
  memset(dynamic_shared(), kNanPoison, sizes.dynamic);
}

char* dynamic_shared() { return memory->bytes + kDynamicBegin; }

unsigned shared_offset(const void* at) { return memory->offset(at); }

void* shared(const void* site, size_t bytes) {
  Shared& m = *memory;
  size_t used = 0;
  for (size_t index = 0; index < m.variable_count; ++index) {
    if (m.variables[index].site == site) return m.bytes + m.variables[index].begin;
    used = m.variables[index].end;
  }
  if ((m.variable_bytes += bytes) > m.sizes.for_variables || m.variable_count == kVariables) {
    abandon("a launch with too much shared memory (%zu bytes in variables, and room for %zu)",
            m.variable_bytes, m.sizes.for_variables);
  }
  const size_t begin = (used + kGap + kUnit - 1) / kUnit * kUnit;
  m.variables[m.variable_count++] = {site, begin, begin + bytes};
  return memset(m.bytes + begin, kPoison, bytes);
}

bool check_shared_access(const void* at, size_t bytes, Access access) {
  const size_t first = memory->offset(at), end = first + bytes;
  if (!memory->holds(first, bytes)) return false;
  for (size_t unit = first / kUnit * kUnit; unit < end; unit += kUnit) {
    memory->unit(unit).add(std::max(first, unit) - unit, std::min(end - unit, kUnit), access,
                           Who::Thread);
  }
  return true;
}

void check_matrix_row(const void* at, unsigned lane) {
  const size_t first = memory->offset(at);
  if (first % kUnit) abandon("a misaligned row of a matrix, from lane %u", lane);
  if (!memory->holds(first, kUnit))
    abandon("a row of a matrix out of bounds, or not in shared memory, from lane %u", lane);
  memory->unit(first).add(0, kUnit, Access::Read, Who::Warp);
}

void begin_shared_copy(const void* to) {
  if (!check_shared_access(to, kUnit, Access::Write))
    abandon("a copy whose destination is out of bounds, or not in shared memory");
  memory->unit(memory->offset(to)).in_flight = true;
}

void end_shared_copy(const void* to) {
  Unit& unit = memory->unit(memory->offset(to));
  unit.in_flight = false;
  unit.add(0, kUnit, Access::Write, Who::Thread);
}

}  // namespace emulator
