#include <atomic>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <vector>

#include "cuda/late_errors.cuh"
#include "include/device_scope.h"
#include "include/wording.h"

namespace jf {
namespace {

constexpr int kMaxDevices = 128;  // torch numbers devices with a signed byte

// The text of one exception: a line for each error.
class Report {
 public:
  void add_line(const std::string& line) { text_ += (text_.empty() ? "" : "\n") + line; }

  void add(const Letter& letter) {
    std::string line;
    spell(letter.messages[letter.failure.site], letter.failure.values,
          [&](char next) { line += next; });
    add_line(line);
  }

  void take_from(Mailbox& mailbox) {
    const u64 unshown = mailbox.take_all([&](const Letter& letter) { add(letter); });
    if (unshown) add_line("further calls that failed: " + std::to_string(unshown));
  }

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Memory is never given back, as a captured graph may still name it.
struct Shared {
  std::mutex mutex;
  std::atomic<Mailbox*> for_stopping[kMaxDevices] = {};
  std::vector<Mailbox*> spare;
  std::map<const char* const*, const char*> messages;
};

Shared& shared = *new Shared;  // never destroyed, as threads may end after main() has

using Block = std::map<int, Mailbox*>;   // by device
thread_local std::vector<Block> blocks;  // the innermost is last

cudaError_t allocate_mapped(void** memory, size_t bytes) {
  // The call may come during a graph capture, which in its usual mode forbids allocating.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status =
      cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

// The caller holds the mutex.
cudaError_t take_mailbox(Mailbox** mailbox) {
  if (shared.spare.empty()) {
    void* memory;
    if (const cudaError_t status = allocate_mapped(&memory, sizeof(Mailbox))) return status;
    shared.spare.push_back(new (memory) Mailbox);
  }
  *mailbox = shared.spare.back();
  shared.spare.pop_back();
  return cudaSuccess;
}

void report_block(Report& report) {
  if (blocks.empty()) return;
  for (const auto& [device, mailbox] : blocks.back()) report.take_from(*mailbox);
}

// Waits for each device that the ops have used. False if one has failed.
bool wait_and_report(Report& report) {
  std::vector<std::string> broken;
  for (int device = 0; device < kMaxDevices; ++device) {
    if (!mailbox_for_stopping(device)) continue;
    try {
      const DeviceScope scope(device);
      if (const cudaError_t status = synchronize(device)) {
        broken.push_back(describe(device, status));
        cudaGetLastError();  // or the next launch would report it again
      }
    } catch (const std::runtime_error& error) {
      broken.push_back(error.what());
    }
  }
  report_block(report);
  for (const std::string& line : broken) report.add_line(line);
  return broken.empty();
}

const char* for_python(const Report& report) {
  thread_local std::string text;
  text = report.text();
  return text.empty() ? nullptr : text.c_str();
}

}  // namespace

cudaError_t open_device(int device) {
  if (mailbox_for_stopping(device)) return cudaSuccess;
  const std::lock_guard lock(shared.mutex);
  Mailbox* mailbox = mailbox_for_stopping(device);
  const cudaError_t status = mailbox ? cudaSuccess : take_mailbox(&mailbox);
  shared.for_stopping[device] = mailbox;
  return status;
}

Mailbox* mailbox_for_stopping(int device) { return shared.for_stopping[device]; }

bool is_stopping(int device) {
  const std::lock_guard lock(shared.mutex);
  const Mailbox* const mailbox = mailbox_for_stopping(device);
  return mailbox && mailbox->first_letter();
}

cudaError_t synchronize(int device) {
  const bool was_stopping = is_stopping(device);
  const cudaError_t status = cudaDeviceSynchronize();
  if (was_stopping && status == cudaSuccess) {  // it has been reset since, as the emulator's can be
    const std::lock_guard lock(shared.mutex);
    mailbox_for_stopping(device)->take_all([](const Letter&) {});
  }
  return status;
}

std::string describe(int device, cudaError_t status) {
  Report report;
  const std::lock_guard lock(shared.mutex);
  const Mailbox* const mailbox = mailbox_for_stopping(device);
  if (const Letter* const cause = mailbox ? mailbox->first_letter() : nullptr) {
    report.add(*cause);
    report.add_line(
        "That check has stopped the device. To go on after one, make the call inside checked().");
  }
  report.add_line(std::string("CUDA error: ") + cudaGetErrorString(status));
  return report.text();
}

bool is_in_checked_block() { return !blocks.empty(); }

cudaError_t mailbox_of_block(int device, Mailbox** mailbox) {
  Block& block = blocks.back();
  if (!block.count(device)) {
    const std::lock_guard lock(shared.mutex);
    if (const cudaError_t status = take_mailbox(mailbox)) return status;
    block[device] = *mailbox;
  }
  *mailbox = block[device];
  return cudaSuccess;
}

cudaError_t share_messages(const char* const* messages, const char** text) {
  const std::lock_guard lock(shared.mutex);
  const char*& known = shared.messages[messages];
  if (!known) {
    std::string joined;
    for (const char* const* each = messages; *each; ++each) joined.append(*each).push_back(0);
    void* memory;
    if (const cudaError_t status = allocate_mapped(&memory, joined.size() + 1)) return status;
    known = static_cast<const char*>(memcpy(memory, joined.c_str(), joined.size() + 1));
  }
  *text = known;
  return cudaSuccess;
}

void raise_late_errors(const Letter* latest) {
  Report report;
  report_block(report);
  if (latest) report.add(*latest);
  if (!report.text().empty()) throw std::runtime_error(report.text());
}

}  // namespace jf

// For the package's check_errors() and checked(). Each returns the text of an error, or null.
#define JF_EXPORTED extern "C" __attribute__((visibility("default")))

JF_EXPORTED const char* jagforge_take_error() {
  jf::Report report;
  jf::wait_and_report(report);
  return jf::for_python(report);
}

JF_EXPORTED const char* jagforge_enter_checked() { return jf::blocks.emplace_back(), nullptr; }

JF_EXPORTED const char* jagforge_leave_checked() {
  jf::Report report;
  if (jf::wait_and_report(report)) {  // or else a kernel may yet post to its mailboxes
    const std::lock_guard lock(jf::shared.mutex);
    for (const auto& [device, mailbox] : jf::blocks.back()) jf::shared.spare.push_back(mailbox);
  }
  jf::blocks.pop_back();
  return jf::for_python(report);
}
