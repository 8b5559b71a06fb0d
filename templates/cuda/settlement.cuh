// What the last kernel of a call does after a failure: it tells the host, and zeroes the results.
#pragma once

#include "cuda/mailbox.cuh"

namespace jf {

template <int kMost>
struct Settlement {
  static constexpr int kResults = kMost;

  Mailbox* mailbox;  // null if another launch posts the failure
  Sender sender;
  int count;
  struct {
    char* data;
    i64 bytes;
  } results[kMost];

  // For every thread of a grid's first row. Its speed is of no concern.
  JF_DEVICE void run(const Faults& faults) const {
    if (mailbox && thread_index() == 0) {
      mailbox->post({sender, faults.status->failure()}, faults.status->mailbox_lock);
    }
    for (int index = 0; index < count; ++index) {
      const auto& result = results[index];
      for (i64 at = thread_index(); at < result.bytes; at += grid_threads()) result.data[at] = 0;
    }
  }
};

using SmallSettlement = Settlement<8>;

}  // namespace jf
