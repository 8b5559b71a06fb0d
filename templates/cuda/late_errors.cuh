// The host's side of a failure that the device finds after its call has returned.
//
// Each device has a mailbox for the failure that stops it. A checked() block has mailboxes of its
// own, and belongs to one host thread, so no error is ever another thread's concern.
#pragma once

#include <string>

#include "cuda/mailbox.cuh"

namespace jf {

// From the first call on, check_errors() waits for that device.
cudaError_t open_device(int device);

// Whether a kernel has said that it stops the device.
bool is_stopping(int device);

// Waits for the device, which must be the current one.
cudaError_t synchronize(int device);

// The error's text, after the message of the failure that has caused it, if one has.
std::string describe(int device, cudaError_t status);

bool is_in_checked_block();
cudaError_t mailbox_of_block(int device, Mailbox** mailbox);
Mailbox* mailbox_for_stopping(int device);

// The messages as LastWords takes them, in memory that kernels can read.
cudaError_t share_messages(const char* const* messages, const char** shared);

// Raises the failures that have reached this thread's checked() block, and after them `latest`,
// that of its current call. Returns if there is neither.
void raise_late_errors(const Letter* latest = nullptr);

}  // namespace jf
