// Carries failures to a host that is not waiting for them: a queue in host memory that the device
// can write. Only one device posts to each.
//
// A device's atomics on host memory are not atomic for the host. So each word has one writer, the
// device or the host, and kernels take turns under a lock that is in device memory.
#pragma once

#include "cuda/faults.cuh"

namespace jf {

struct Letter {
  const char* const* messages;
  Failure failure;
};

struct Mailbox {
  static constexpr Atomic kLetters = 8;

  Atomic posted = 0, overflowed = 0;            // written by the device
  Atomic taken = 0, overflowed_when_taken = 0;  // written by the host
  Letter letters[kLetters] = {};

  // For one thread of a kernel.
  JF_DEVICE void post(const Letter& letter, unsigned* lock) {
    while (atomicCAS(lock, 0u, 1u) != 0) continue;
    __threadfence_system();
    const Atomic next = platform::load_relaxed(&posted);
    if (next - platform::load_relaxed(&taken) < kLetters) {
      __threadfence_system();
      letters[next % kLetters] = letter;
      __threadfence_system();
      platform::store_relaxed(&posted, next + 1);
    } else {
      platform::store_relaxed(&overflowed, platform::load_relaxed(&overflowed) + 1);
    }
    __threadfence_system();
    atomicExch(lock, 0u);
  }

  // The next two are for one host thread at a time.
  const Letter* first_letter() const {
    return taken < platform::load_from_device(&posted) ? &letters[taken % kLetters] : nullptr;
  }

  // Returns the number of letters that have found no room.
  template <class Read>
  u64 take_all(Read read) {
    for (const Atomic end = platform::load_from_device(&posted); taken < end;) {
      read(letters[taken % kLetters]);
      __atomic_store_n(&taken, taken + 1, __ATOMIC_RELEASE);
    }
    const Atomic before = overflowed_when_taken;
    overflowed_when_taken = max(before, platform::load_from_device(&overflowed));
    return overflowed_when_taken - before;
  }
};

}  // namespace jf
