// Decides which host thread hears of a failure that the device finds after its call has returned.
//
// The thread that made the call always does, once. Until then, check_errors() tells any other
// thread too, since that may hold the results: a backward pass runs on a thread of torch's own.
#pragma once

#include "cuda/mailbox.cuh"

namespace jf {

// The device's mailbox. From the first call on, check_errors() waits for that device.
cudaError_t open_mailbox(int device, Mailbox** mailbox);

// Unlike the system's ids, these are never used again.
u64 this_thread_number();

// Raises what this thread's earlier calls have left in `mailbox`, and after them `latest`, the
// failure of its current call. Returns if there is neither.
void raise_own_errors(Mailbox& mailbox, const Letter* latest = nullptr);

}  // namespace jf
