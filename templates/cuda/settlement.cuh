// What the last kernel of a call does after a failure. It tells the host, and then it stops the
// device or, inside checked(), zeroes the results.
#pragma once

#include "cuda/mailbox.cuh"
#include "include/wording.h"

namespace jf {

// What a kernel needs to word a failure itself.
struct LastWords {
  static constexpr int kRoom = 1024;

  const char* messages;  // the op's, end to end, each with its terminator
  char* text;

  JF_DEVICE void say_and_stop(const Status& status) const {
    const char* message = messages;
    for (Atomic skipped = 0; skipped < status.site; ++message) skipped += *message == 0;
    int size = 0;
    spell(message, status.values, [&](char letter) {
      if (size < kRoom - 1) text[size++] = letter;
    });
    text[size] = 0;
    platform::stop(text);
  }
};

template <int kMost>
struct Settlement {
  static constexpr int kResults = kMost;

  Mailbox* mailbox;  // null if another launch posts the failure
  const char* const* messages;
  LastWords last_words;  // empty inside checked()
  int count;
  struct {
    char* data;
    i64 bytes;
  } results[kMost];

  // For every thread of a grid's first row. Its speed is of no concern, and it is compiled once.
  __attribute__((noinline)) __device__ void run(Faults faults) const {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 threads = i64(gridDim.x) * blockDim.x;
    if (mailbox && thread == 0) {
      mailbox->post({messages, faults.status->failure()}, faults.status->mailbox_lock);
      if (last_words.text) last_words.say_and_stop(*faults.status);
    }
    for (int index = 0; index < count; ++index) {
      const auto& result = results[index];
      for (i64 at = thread; at < result.bytes; at += threads) result.data[at] = 0;
    }
  }
};

using SmallSettlement = Settlement<8>;

}  // namespace jf
