// How a check fails in a kernel.
//
// The thread notes its failure in the call's status and skips its item; the call's later kernels
// see that, and do nothing. The last of them settles it: see settlement.cuh.
#pragma once

#include "cuda/warp.cuh"
#include "include/call.h"

namespace jf {

// One for each call, in device memory.
struct Status {
  static constexpr int kPositionBits = 48;

  // The launch and the position of the failure. The least wins, which is the one the CPU reports.
  Atomic key = kBlank;
  Atomic lock = 0;
  Atomic site = 0, values[Failure::kValues] = {};
  i64 total = 0;                     // of the latest scan
  unsigned* mailbox_lock = nullptr;  // one for the device

  bool failed() const { return key != kBlank; }

  JF_INLINE Failure failure() const {
    Failure result{i64(site)};
    for (int index = 0; index < Failure::kValues; ++index) result.values[index] = values[index];
    return result;
  }
};

// The first parameter of every kernel that works for a call.
struct Faults {
  Status* status;
  Atomic launch;
  i64 earlier_positions = 0;  // of the checks that ride in this launch

  // All threads get one answer: a failure in this launch does not change it.
  JF_DEVICE bool earlier() const {
    return platform::load_cached(&status->key) >> Status::kPositionBits < launch;
  }

  JF_DEVICE void report(i64 position, const Failure& failure) const {
    constexpr Atomic kLast = (Atomic{1} << Status::kPositionBits) - 1;
    const Atomic key = launch << Status::kPositionBits | min<Atomic>(earlier_positions + position, kLast);
    if (platform::load_relaxed(&status->key) <= key || atomicMin(&status->key, key) <= key) return;
    for (bool done = false; !done;) {
      if (atomicCAS(&status->lock, Atomic{0}, Atomic{1}) != 0) continue;
      __threadfence();
      if (platform::load_relaxed(&status->key) == key) {
        atomicExch(&status->site, Atomic(failure.site));
#pragma unroll
        for (int k = 0; k < Failure::kValues; ++k) {
          atomicExch(&status->values[k], Atomic(failure.values[k]));
        }
      }
      __threadfence();
      atomicExch(&status->lock, Atomic{0});
      done = true;
    }
  }
};

// search() on a table that stays the same for many keys. The table stays in the L1 cache.
struct Searcher {
  Array<uint8_t, int8_t, int16_t, uint16_t, uint32_t, int32_t, int64_t> table;

  Searcher() = default;

  template <class... Ts>
  JF_INLINE explicit Searcher(const Array<Ts...>& offsets) {
    table.data = offsets.data;
    table.rows = offsets.rows;
    table.dtype = offsets.dtype;
  }
};

// What a step's functions are given.
struct Context {
  Failure failure;

  template <class... Values>
  JF_INLINE bool fail(int site, Values... values) {
    failure = {site, {i64(values)...}};
    return false;
  }

  template <class Hoisted>
  JF_INLINE bool in_mode(const Hoisted& hoisted, int bit) const {
    return hoisted.mode >> bit & 1;
  }

  JF_INLINE i64 search(const Searcher& searcher, u64 key) const {
    return jf::search(searcher.table, key);
  }
};

// Runs one iteration of a step. False if a check failed, which is then reported at `position`.
template <class Step, class... Params>
JF_DEVICE bool computed(const Faults& faults, i64 position, const Step& step,
                        const typename Step::Hoisted& hoisted, typename Step::Values& values,
                        Params... params) {
  Context context;
  if (step.compute(context, hoisted, params..., values)) return true;
  faults.report(position, context.failure);
  return false;
}

template <class Step, class = void>
constexpr bool kHasRiders = false;
template <class Step>
constexpr bool kHasRiders<Step, std::void_t<decltype(&Step::riders)>> = true;

// Runs the checks of earlier steps that ride with this one. The step's own failures rank after them.
template <class Step>
JF_DEVICE Faults validated(Faults faults, const Step& step) {
  if constexpr (kHasRiders<Step>) {
    for (i64 index = thread_index(); index < step.riders; index += grid_threads()) {
      Context context;
      if (!step.validate(context, index)) faults.report(index, context.failure);
    }
    faults.earlier_positions = step.riders;
  }
  return faults;
}

// The hoisted values of a step that has no groups. One thread finds them for the block, since a
// Divider takes a 128-bit division.
template <class Step>
JF_DEVICE typename Step::Hoisted lift_for_block(const Step& step) {
  if constexpr (std::is_empty_v<typename Step::Hoisted>) {
    return {};
  } else {
    JF_SHARED(hoisted, typename Step::Hoisted);
    if (threadIdx.x == 0) hoisted = step.hoist(0);
    __syncthreads();
    return hoisted;
  }
}

}  // namespace jf
