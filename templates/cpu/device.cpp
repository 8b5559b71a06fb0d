#include "cpu/device.h"

#include <stdlib.h>

#include <atomic>
#include <new>

#include "cpu/streams.h"

namespace jf {
namespace {

// Starting a thread's task costs about as much as copying this. Tests set JAGFORGE_CPU_GRAIN to 1,
// so that small inputs are split too, and run in tiles.
const i64 kGrain = [] {
  const char* text = getenv("JAGFORGE_CPU_GRAIN");
  return text ? max<i64>(atoll(text), 1) : 128 << 10;
}();

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
      __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    return wide ? Isa::Avx512 : Isa::Avx2;
  }
#endif
  return Isa::Portable;
}

Isa allowed_isa() {
  const char* text = getenv("JAGFORGE_CPU_ISA");
  if (text && !strcmp(text, "portable")) return Isa::Portable;
  return text && !strcmp(text, "avx2") ? Isa::Avx2 : Isa::Avx512;
}

// AMD's cores share 32 MiB of cache. One core of Intel's servers streams more slowly than it
// stores.
i64 streamed_bytes() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (kGrain == 1) return 1;
  if (__builtin_cpu_is("amd")) return 32 << 20;
#endif
  return INT64_MAX;
}

}  // namespace

const i64 kStreamedBytes = streamed_bytes();
const Isa kIsa = min(best_isa(), allowed_isa());
const i64 IntegerTile::kFewest = kGrain == 1 ? 2 : 16;

void record(Failure& failure, int site, i64 a, i64 b, i64 c, i64 d, i64 e, i64 f) {
  failure = {site, {a, b, c, d, e, f}};
}

i64 Device::tasks_for(i64 bytes) const {
  return bytes < 2 * kGrain ? 1 : min<i64>(bytes / kGrain, thread_count());
}

Failure Device::attempt(i64 tasks, void (*run)(const void*, const Task&), const void* context) {
  std::atomic<bool> out_of_memory{false};
  Failure only, *const failures = tasks == 1 ? &only : call.host_array<Failure>(tasks);
  const auto run_some = [&](i64 begin, i64 end) {
    try {
      for (i64 index = begin; index < end; ++index) {
        run(context, {index, tasks, *new (failures + index) Failure});
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  if (tasks == 1) {
    run_some(0, 1);
  } else {
    run_in_parallel(
        tasks,
        [](i64 begin, i64 end, void* f) { (*static_cast<decltype(&run_some)>(f))(begin, end); },
        const_cast<void*>(static_cast<const void*>(&run_some)));
  }
  if (out_of_memory) call.out_of_memory("a kernel's scratch memory");
  for (i64 index = 0; index < tasks; ++index) {
    if (failures[index]) return failures[index];
  }
  return {};
}

void run_on_device(Call& call, const char* const* messages, void (*run)(Call&, Device&)) {
  call.messages = messages;
  Device device(call);
  run(call, device);
}

}  // namespace jf

extern "C" [[gnu::visibility("default")]] const char* jagforge_cpu_isa() {
  return jf::kIsa == jf::Isa::Avx512 ? "avx512" : jf::kIsa == jf::Isa::Avx2 ? "avx2" : "portable";
}
