// Runs a kernel: its blocks one after another and a block's threads in turns, both in random order.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/state.h"

namespace emulator {

thread_local const Running* running = nullptr;

namespace {

constexpr unsigned kMaxThreads = 1024, kMaxGridYZ = 65535;

bool same(Site a, Site b) {
  return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file));
}

const char* base_name(Site site) {
  return strrchr(site.file, '/') ? strrchr(site.file, '/') + 1 : site.file;
}

uint64_t volume(Index size) { return uint64_t(size.x) * size.y * size.z; }

Index unravel(uint64_t flat, Index size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y),
          unsigned(flat / size.x / size.y)};
}

// SplitMix64. A number is drawn at each switch of threads, so it has to be quick.
struct Random {
  uint64_t state;

  uint64_t below(uint64_t count) {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits >> 32) * count >> 32;
  }
};

// A barrier or a warp call at which threads gather.
struct Meeting {
  Site site;
  int variant;
  unsigned arrived = 0;
  uint32_t synced = 0;
};

// A mask names an aligned run of 1, 2, 4, 8, 16 or 32 lanes. Each run has a meeting of its own.
struct Warp {
  static constexpr unsigned kRunSizes = 6;

  Meeting runs[2 * kWarp];  // as a binary heap
  uint64_t brought[kWarp];
  const void* operands[kWarp];
  // Of the latest meeting of each size, which a lane may read while others go to the next.
  uint64_t met[kRunSizes][kWarp];
  uint32_t synced[kWarp][kRunSizes];

  Meeting& whole() { return runs[1]; }
};

struct Scheduler {
  Fiber host, fibers[kMaxThreads];
  Index grid, block, block_index, thread_indices[kMaxThreads];
  unsigned threads;
  SharedSizes shared;
  void (*run)(const void*);
  Random random;
  unsigned ready[kMaxThreads], ready_count;
  unsigned in_order;  // so many of the last that are ready go next, with no draw
  Running state;
  Meeting barrier;
  Warp warps[kMaxThreads / kWarp];
  bool abandoned;

  // Goes on with any thread that is ready, or with the host if none is.
  void pass_on(Fiber& from) {
    if (ready_count == 0 || abandoned) return from.switch_to(host);
    unsigned& chosen = ready[in_order ? (--in_order, ready_count - 1) : random.below(ready_count)];
    Fiber& next = fibers[state.thread = chosen];
    chosen = ready[--ready_count];
    state.block_synced = barrier.synced;
    state.run_synced = warps[state.thread / kWarp].synced[state.thread % kWarp];
    state.stack_end = (state.stack = next.stack()) + Fiber::kStack;
    if (&next != &from) from.switch_to(next);
  }

  void make_ready(unsigned first, unsigned count) {
    std::iota(ready + ready_count, ready + ready_count + count, first);
    ready_count += count;
  }

  void pause() { pass_on(fibers[state.thread]); }

  // Threads [first, first + count) meet. The last to arrive calls `complete`, and frees the others.
  template <class Complete>
  void meet(Meeting& meeting, Site site, unsigned first, unsigned count, Complete complete,
            int variant = 0) {
    if (meeting.arrived && (!same(meeting.site, site) || meeting.variant != variant)) {
      abandon("threads that must meet wait at both %s:%d and %s:%d", base_name(meeting.site),
              meeting.site.line, base_name(site), site.line);
    }
    meeting.site = site, meeting.variant = variant;
    if (state.counting && count >= kWarp) count_meeting();
    if (++meeting.arrived == count) {
      meeting.arrived = 0;
      complete();
      make_ready(first, count);
    }
    pause();
  }

  // As on a device, this orders no memory accesses, unless it `syncs`.
  const uint64_t* exchange(unsigned mask, Site site, uint64_t value, bool syncs = false) {
    const unsigned lane = state.thread % kWarp, first = __builtin_ctzll(mask | 1ull << kWarp),
                   size = __builtin_ctzll(~(uint64_t(mask) >> first));
    if (size == 0 || (size & (size - 1)) || first != (lane & -size) ||
        uint64_t(mask) >> (first + size)) {
      abandon("the mask %#x is not an aligned run of lanes around lane %u", mask, lane);
    }
    Warp& warp = warps[state.thread / kWarp];
    uint64_t* const met = warp.met[__builtin_ctz(size)];
    warp.brought[lane] = value;
    meet(warp.runs[(kWarp + first) >> __builtin_ctz(size)], site, state.thread - lane + first, size,
         [&] {
           std::copy_n(warp.brought + first, size, met + first);
           state.now += syncs;
           for (unsigned other = first; syncs && other < first + size; ++other)
             std::fill_n(warp.synced[other], __builtin_ctz(size) + 1, state.now);
         });
    return met;
  }

  void run_block(void (*entry)()) {
    begin_shared(shared);
    state.block_began = ++state.now;
    barrier = {};
    for (unsigned warp = 0; warp * kWarp < threads; ++warp) {
      std::fill_n(warps[warp].runs, 2 * kWarp, Meeting{});
      memset(warps[warp].synced, 0, sizeof(Warp::synced));
    }
    ready_count = in_order = 0;
    make_ready(0, threads);
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].reset(entry, thread);
    running = &state;
    pass_on(host);
    running = nullptr;
    if (state.counting) end_block_costs(threads);
    for (unsigned warp = 0; warp * kWarp < threads; ++warp) {
      for (unsigned run = 1; run < kWarp; ++run)
        require_over(warps[warp].runs[run], kWarp >> (31 - __builtin_clz(run)), "warp call");
    }
    require_over(barrier, threads, "barrier");
  }

  void require_over(const Meeting& meeting, unsigned count, const char* what) {
    if (abandoned || !meeting.arrived) return;
    abandoned = true;
    report("%u of %u threads never reach the %s at %s:%d", count - meeting.arrived, count, what,
           base_name(meeting.site), meeting.site.line);
  }
};

// Set by a thread's first launch, and quicker to reach than a thread_local with a constructor.
thread_local Scheduler* current __attribute__((tls_model("initial-exec"))) = nullptr;

Scheduler& scheduler() { return *current; }

void run_thread() {
  Scheduler& s = scheduler();
  s.run(s.state.parameters);
  require_no_copies();
  s.pause();
}

const char* refusal(Index grid, Index block, size_t bytes) {
  if (volume(grid) == 0 || volume(block) == 0) return "an empty grid or block";
  if (volume(block) > kMaxThreads || block.z > 64) return "too many threads in a block";
  if (grid.x > limits().grid_x || grid.y > kMaxGridYZ || grid.z > kMaxGridYZ)
    return "too many blocks";
  return bytes - sizeof(void*) > limits().parameter_bytes ? "too many parameter bytes" : nullptr;
}

}  // namespace

void launch(const void* kernel, Index grid, Index block, size_t shared_bytes,
            void (*run)(const void*), const void* parameters, size_t bytes) {
  if (const char* why = refusal(grid, block, bytes)) return report("a launch with %s", why);
  const std::optional<SharedSizes> shared = shared_sizes(kernel, shared_bytes);
  if (!shared) {
    return report("a launch with too much shared memory (%zu bytes, and the kernel may have %zu)",
                  shared_bytes, allowed_shared(kernel));
  }
  if (jagforge_emulator_controls()->stopped) return;
  thread_local const auto instance = std::make_unique<Scheduler>();
  Scheduler& s = *(current = instance.get());
  s.grid = grid, s.block = block, s.threads = volume(block), s.run = run, s.abandoned = false;
  for (unsigned thread = 0; thread < s.threads; ++thread)
    s.thread_indices[thread] = unravel(thread, block);
  s.shared = *shared;
  s.random = {jagforge_emulator_controls()->seed};
  s.state = {};
  s.state.counting = jagforge_emulator_controls()->counting;
  s.state.old_device = jagforge_emulator_controls()->old_device;
  begin_global_memory();
  begin_copies(s.threads);
  begin_costs(kernel, volume(grid), bytes - sizeof(void*));
  s.state.parameters_end = (s.state.parameters = static_cast<const char*>(parameters)) + bytes;
  std::vector<uint64_t> order(volume(grid));
  std::iota(order.begin(), order.end(), 0);
  for (size_t turn = 0; turn < order.size() && !s.abandoned; ++turn) {
    std::swap(order[turn], order[turn + s.random.below(order.size() - turn)]);
    s.block_index = unravel(order[turn], grid);
    s.run_block(run_thread);
  }
  forget_accesses();
  end_costs();
}

void abandon(const char* format, ...) {
  char text[400];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof(text), format, values);
  va_end(values);
  Scheduler& s = scheduler();
  report("%s, in thread %u of block %u (seed %lu)", text, s.state.thread, s.block_index.x,
         jagforge_emulator_controls()->seed);
  s.abandoned = true;
  s.pause();
  __builtin_trap();
}

void stop(const char* text) {
  fprintf(stderr, "jagforge: Assertion `%s` failed.\n", text);
  jagforge_emulator_controls()->stopped = kStopped;
  scheduler().abandoned = true;
  scheduler().pause();
  __builtin_trap();
}

Index thread_index() { return scheduler().thread_indices[running->thread]; }
Index block_index() { return scheduler().block_index; }
Index block_size() { return scheduler().block; }
Index grid_size() { return scheduler().grid; }

void sync_block(Site site) {
  Scheduler& s = scheduler();
  s.meet(s.barrier, site, 0, s.threads, [&] {
    s.barrier.synced = ++s.state.now;
    if (s.state.counting) count_requests();
  });
}

void let_others_run() {
  Scheduler& s = scheduler();
  if (s.ready_count == 0) abandon("a thread waits for a value that no running thread can write");
  s.make_ready(s.state.thread, 1);
  s.pause();
}

void fence() { scheduler().state.fenced = ++scheduler().state.now; }

void sync_warp(unsigned mask, Site site) { scheduler().exchange(mask, site, 0, true); }

void act_as_warp(Site site, int variant, const void* operands, void (*act)(const void* const*)) {
  Scheduler& s = scheduler();
  Warp& warp = s.warps[s.state.thread / kWarp];
  warp.operands[s.state.thread % kWarp] = operands;
  // Tiles are mostly these instructions, and are quicker if one warp's stacks stay in the cache.
  const auto complete = [&] { act(warp.operands), s.in_order = kWarp; };
  s.meet(warp.whole(), site, s.state.thread / kWarp * kWarp, kWarp, complete, variant);
}

uint64_t value_of_lane(unsigned mask, Site site, uint64_t value, unsigned lane) {
  if (!(mask >> lane & 1)) abandon("a shuffle reads lane %u, which its mask leaves out", lane);
  return scheduler().exchange(mask, site, value)[lane];
}

unsigned lanes_that_bring(unsigned mask, Site site, uint64_t value, uint64_t wanted) {
  const uint64_t* values = scheduler().exchange(mask, site, value);
  unsigned found = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) found |= unsigned(values[lane] == wanted) << lane;
  return found & mask;
}

}  // namespace emulator
