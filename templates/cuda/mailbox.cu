#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/mailbox.cuh"

namespace jf {
namespace {

constexpr int kMaxDevices = 128;  // torch numbers devices with a signed byte

Mailbox* mailboxes[kMaxDevices];
std::mutex mutex;

Mailbox* existing(int device) { return __atomic_load_n(&mailboxes[device], __ATOMIC_ACQUIRE); }

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void wait_for(int device) {
  int current;
  require(cudaGetDevice(&current));
  require(cudaSetDevice(device));
  const cudaError_t status = cudaDeviceSynchronize();
  require(cudaSetDevice(current));
  require(status);
}

}  // namespace

cudaError_t find_mailbox(int device, Mailbox** mailbox) {
  if ((*mailbox = existing(device))) return cudaSuccess;
  const std::lock_guard lock(mutex);
  if ((*mailbox = existing(device))) return cudaSuccess;
  // The first call may come during a graph capture, which in its usual mode forbids allocating.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* page;
  const cudaError_t status = cudaHostAlloc(&page, sizeof(Mailbox), cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (status != cudaSuccess) return status;
  *mailbox = static_cast<Mailbox*>(memset(page, 0, sizeof(Mailbox)));
  __atomic_store_n(&mailboxes[device], *mailbox, __ATOMIC_RELEASE);
  return cudaSuccess;
}

void raise_posted_failure(int device) {
  Mailbox* const mailbox = existing(device);
  const auto full = [&] {
    return __atomic_load_n(&mailbox->state, __ATOMIC_ACQUIRE) == Mailbox::kFull;
  };
  if (!mailbox || !full()) return;
  const std::lock_guard lock(mutex);
  if (!full()) return;
  const Mailbox taken = *mailbox;
  __atomic_store_n(&mailbox->state, Mailbox::kEmpty, __ATOMIC_RELEASE);
  raise(taken.messages, taken.failure);
}

}  // namespace jf

// Waits for each device that the ops have used. Returns the first failure's message, or null.
extern "C" __attribute__((visibility("default"))) const char* jagforge_take_error() {
  thread_local std::string message;
  try {
    for (int device = 0; device < jf::kMaxDevices; ++device) {
      if (!jf::existing(device)) continue;
      jf::wait_for(device);
      jf::raise_posted_failure(device);
    }
  } catch (const std::runtime_error& error) {
    return (message = error.what()).c_str();
  }
  return nullptr;
}
