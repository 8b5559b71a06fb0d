#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>

#include "cuda/late_errors.cuh"
#include "include/device_scope.h"

namespace jf {
namespace {

constexpr int kMaxDevices = 128;  // torch numbers devices with a signed byte
constexpr u64 kShownErrors = 8, kRememberedErrors = 1024;

// A failed call or, with no sender, a number of them that found the mailbox full.
struct Error {
  Letter letter;
  u64 calls;

  u64 thread() const { return letter.sender.thread; }
};

using Errors = std::map<u64, Error>;  // by their numbers, which count from 0 as they arrive

// The text of one exception: a line for each error.
class Report {
 public:
  void add(const Error& error) {
    if (!error.letter.failure || lines_ >= kShownErrors) {
      unshown_ += error.calls;
      return;
    }
    try {
      raise(error.letter.sender.messages, error.letter.failure);
    } catch (const std::runtime_error& worded) {
      add_line(worded.what());
    }
  }

  void add_line(const std::string& line) { text_ += (lines_++ ? "\n" : "") + line; }
  bool empty() const { return !lines_ && !unshown_; }

  std::string finish() {
    if (unshown_) add_line("further calls that failed: " + std::to_string(unshown_));
    return text_;
  }

 private:
  std::string text_;
  u64 lines_ = 0, unshown_ = 0;
};

struct Thread {
  Errors own;      // of its calls, until it is told
  u64 next_error;  // its check_errors() has passed the shared errors before this one
};

// All of it is guarded by `mutex`.
struct Ledger {
  std::mutex mutex;
  Mailbox* mailboxes[kMaxDevices] = {};
  std::map<u64, Thread> threads;  // the living ones, by their numbers, which count from 1
  Errors shared;                  // those that another thread's check_errors() raises
  u64 thread_count = 0, error_count = 0;
  u64 first_unchecked = 0;  // no check_errors() has come to this error; new threads start here

  void collect(Mailbox& mailbox) {
    const u64 overflowed = mailbox.take_all([&](const Letter& letter) {
      const auto caller = threads.find(letter.sender.thread);
      if (caller != threads.end()) caller->second.own[error_count] = {letter, 1};
      shared[error_count++] = {letter, 1};
    });
    if (overflowed) shared[error_count++] = {{}, overflowed};
  }

  // A replay's error stays shared, as the thread that replayed the graph is not known.
  void report_own(u64 thread, Report& report) {
    Errors& own = threads.at(thread).own;
    for (const auto& [number, error] : own) {
      report.add(error);
      if (!error.letter.sender.captured) shared.erase(number);
    }
    own.clear();
  }

  // Other threads' errors are not mixed with a thread's own; they wait for its next check.
  void report_shared(u64 thread, Report& report) {
    const bool has_own = !report.empty();
    u64& next = threads.at(thread).next_error;
    for (auto at = shared.lower_bound(next); at != shared.end(); next = at++->first + 1) {
      if (at->second.thread() == thread) continue;
      if (has_own && at->second.thread()) break;
      report.add(at->second);
    }
    first_unchecked = max(first_unchecked, next);
    while (shared.size() > kRememberedErrors && shared.begin()->first < first_unchecked) {
      shared.erase(shared.begin());
    }
  }
};

Ledger& ledger = *new Ledger;  // never destroyed, as threads may end after main() has

struct Membership {
  u64 number;

  Membership() {
    const std::lock_guard lock(ledger.mutex);
    ledger.threads[number = ++ledger.thread_count] = {{}, ledger.first_unchecked};
  }

  ~Membership() {
    const std::lock_guard lock(ledger.mutex);
    ledger.threads.erase(number);
  }
};

Mailbox* mailbox_of(int device) {
  const std::lock_guard lock(ledger.mutex);
  return ledger.mailboxes[device];
}

void wait_for(int device) {
  const DeviceScope scope(device);
  if (const cudaError_t status = cudaDeviceSynchronize(); status != cudaSuccess) {
    cudaGetLastError();  // or the next launch would report it again
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

std::string take_errors() {
  const u64 thread = this_thread_number();
  std::string broken;
  for (int device = 0; device < kMaxDevices; ++device) {
    try {
      if (mailbox_of(device)) wait_for(device);
    } catch (const std::runtime_error& error) {
      broken = error.what();
    }
  }
  const std::lock_guard lock(ledger.mutex);
  for (Mailbox* mailbox : ledger.mailboxes) {
    if (mailbox) ledger.collect(*mailbox);
  }
  Report report;
  ledger.report_own(thread, report);
  ledger.report_shared(thread, report);
  if (!broken.empty()) report.add_line(broken);
  return report.finish();
}

}  // namespace

cudaError_t open_mailbox(int device, Mailbox** mailbox) {
  const std::lock_guard lock(ledger.mutex);
  if ((*mailbox = ledger.mailboxes[device])) return cudaSuccess;
  // The first call may come during a graph capture, which in its usual mode forbids allocating.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* memory;
  const cudaError_t status =
      cudaHostAlloc(&memory, sizeof(Mailbox), cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (status == cudaSuccess) *mailbox = ledger.mailboxes[device] = new (memory) Mailbox;
  return status;
}

u64 this_thread_number() {
  thread_local const Membership membership;
  return membership.number;
}

void raise_own_errors(Mailbox& mailbox, const Letter* latest) {
  const u64 thread = this_thread_number();
  const std::lock_guard lock(ledger.mutex);
  ledger.collect(mailbox);
  Report report;
  ledger.report_own(thread, report);
  if (latest) report.add({*latest, 1});
  if (!report.empty()) throw std::runtime_error(report.finish());
}

}  // namespace jf

// Waits for each device that the ops have used. Returns the errors for this thread, or null.
extern "C" __attribute__((visibility("default"))) const char* jagforge_take_error() {
  thread_local std::string text;
  text = jf::take_errors();
  return text.empty() ? nullptr : text.c_str();
}
