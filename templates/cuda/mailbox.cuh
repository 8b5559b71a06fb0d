// Carries a failure to a host that is not waiting for it: a page of host memory that the device
// can write. Each device has one, which keeps the first failure until the host takes it.
#pragma once

#include "cuda/faults.cuh"

namespace jf {

struct Mailbox {
  enum : unsigned { kEmpty, kWriting, kFull };

  unsigned state;
  const char* const* messages;
  Failure failure;

  JF_DEVICE void post(const char* const* texts, const Failure& found) {
    if (atomicCAS(&state, unsigned(kEmpty), unsigned(kWriting)) != kEmpty) return;
    messages = texts;
    failure = found;
    __threadfence_system();
    atomicExch(&state, unsigned(kFull));
  }
};

cudaError_t find_mailbox(int device, Mailbox** mailbox);

// Raises the failure that an earlier call has left on the device, if there is one.
void raise_posted_failure(int device);

}  // namespace jf
