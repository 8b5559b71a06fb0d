#include <stdlib.h>

#include <exception>

#include "cuda/device.cuh"
#include "cuda/late_errors.cuh"

namespace jf {
namespace {

// Under a memory checker, each request ends where an allocation does. compute-sanitizer needs
// torch's caching turned off for the same reason.
#ifdef JF_SANITIZED
constexpr bool kExactAllocations = true;
#else
const bool kExactAllocations = getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") != nullptr;
#endif
constexpr i64 kAlignment = 256, kSlab = 256 << 10;
constexpr int kWaves = 4;  // blocks that end at different times then leave the device idle less

i64 padded(i64 bytes, i64 unit) { return saturating_add(bytes, unit - 1) / unit * unit; }

// The emulator takes a call's CPU tensors for those of device 0.
int index_of(const Call& call) { return max(call.device_index(), 0); }

// Host data travels as a kernel's parameter. Unlike a copy from host memory, that never makes the
// host wait, and a CUDA graph keeps the bytes themselves.
template <int kBytes>
struct Parcel {
  u64 words[kBytes / 8];
};

template <int kBytes>
JF_KERNEL unpack(u64* target, int count, const __grid_constant__ Parcel<kBytes> parcel) {
  for (int word = threadIdx.x; word < count; word += kThreads) target[word] = parcel.words[word];
}

template <int kCount>
struct Results {
  struct {
    char* data;
    i64 bytes;
  } items[kCount];
};

JF_DEVICE_VARIABLE(mailbox_lock, unsigned);

// The last kernel of a call. It has work only after a failure, so its speed is of no concern.
template <int kCount>
JF_KERNEL settle_failure(Faults faults, Mailbox* mailbox, Sender sender, int count,
                         const __grid_constant__ Results<kCount> results) {
  if (!faults.earlier()) return;
  if (mailbox && thread_index() == 0) {
    mailbox->post({sender, faults.status->failure()}, &mailbox_lock);
  }
  for (int index = 0; index < count; ++index) {
    const auto& result = results.items[index];
    for (i64 at = thread_index(); at < result.bytes; at += grid_threads()) result.data[at] = 0;
  }
}

}  // namespace

// The binding has made the call's device the current one.
Device::Device(Call& call) : call(call), stream_(static_cast<cudaStream_t>(call.stream())) {
  const int index = index_of(call);
  int processors, threads, grid, driver;
  check(open_mailbox(index, &mailbox_));
  raise_own_errors(*mailbox_);
  check(cudaDriverGetVersion(&driver));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, index));
  check(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, index));
  check(cudaDeviceGetAttribute(&grid, cudaDevAttrMaxGridDimX, index));
  most_blocks_ = min(processors * (threads / kThreads) * kWaves, grid);
  large_parameters_ = driver >= kLargeParametersSince;
  adopt_tensors();
}

Device::~Device() { platform::release_all(); }

void Device::check(cudaError_t status) const {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  call.refuse("CUDA error: %s", cudaGetErrorString(status));
}

bool Device::capturing() const {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream_, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

void Device::adopt_tensors() {
  for (const TensorList held = call.held(); adopted_ < held.size; ++adopted_) {
    const Tensor& tensor = held[adopted_];
    const bool input = adopted_ < call.argument_tensors();
    platform::adopt(tensor.data, tensor.numel() * bytes_of(tensor.dtype),
                    input ? platform::Memory::Input : platform::Memory::Fresh);
  }
}

char* Device::allocate(i64 bytes) {
  adopt_tensors();
  char* const data = call.allocate(DType::Uint8, {bytes}).data;
  ++adopted_;  // only the pieces that are handed out count as the device's
  return data;
}

void* Device::memory(i64 count, i64 bytes_each) {
  const i64 bytes = saturating_mul(count, bytes_each),
            room = padded(saturating_add(bytes, 1), kAlignment);
  char* data;
  if (kExactAllocations || room > kSlab / 2) {
    data = allocate(bytes);
  } else {
    if (slab_end_ - slab_ < room) slab_end_ = (slab_ = allocate(kSlab)) + kSlab;
    data = (slab_ += room) - room;
  }
  platform::adopt(data, bytes, platform::Memory::Fresh);
  return data;
}

// Uploads gather in one buffer, so that a launch's lists and the call's status travel together.
void* Device::upload_bytes(const void* data, i64 bytes) {
  const i64 room = padded(bytes, 16);
  if (room > upload_room_) {
    send_uploads();
    upload_room_ = kExactAllocations ? room : max<i64>(padded(4 * room, 16), 8 << 10);
    pending_ = {scratch<char>(upload_room_), call.host_array<char>(upload_room_), 0};
  }
  memcpy(pending_.staged + pending_.bytes, data, bytes);
  memset(pending_.staged + pending_.bytes + bytes, 0, room - bytes);
  upload_room_ -= room;
  return pending_.target + (pending_.bytes += room) - room;
}

template <int kBytes>
void Device::send(char* target, const char* staged, i64 bytes) {
  Parcel<kBytes> parcel;
  memcpy(parcel.words, staged, bytes);
  launch_plain(unpack<kBytes>, 1, reinterpret_cast<u64*>(target), int(bytes / 8), parcel);
}

void Device::send_uploads() {
  while (pending_.bytes) {
    const i64 bytes =
        min<i64>(pending_.bytes, large_parameters_ ? kParameterBytes : kSmallParameterBytes);
    if (bytes <= 256) {
      send<256>(pending_.target, pending_.staged, bytes);
    } else if (bytes <= kSmallParameterBytes) {
      send<kSmallParameterBytes>(pending_.target, pending_.staged, bytes);
    } else {
      send<kParameterBytes>(pending_.target, pending_.staged, bytes);
    }
    pending_ = {pending_.target + bytes, pending_.staged + bytes, pending_.bytes - bytes};
  }
}

Faults Device::prepare(Checks checks) {
  if (!status_) {
    const Status fresh;
    status_ = static_cast<Status*>(upload_bytes(&fresh, sizeof(fresh)));
  }
  adopt_tensors();
  send_uploads();
  unseen_checks_ |= checks == Checks::Yes;
  return {status_, launches_++};
}

Spread Device::spread(i64 items, i64 granule, i64 most_warps) const {
  const i64 warps = max<i64>(min(most_warps, i64(most_blocks_) * kWarps), 1);
  return {items, max<i64>(ceil_div(ceil_div(items, granule), warps), 1) * granule};
}

void Device::fill(void* data, int byte, i64 bytes) {
  adopt_tensors();
  if (bytes) check(cudaMemsetAsync(data, byte, bytes, stream_));
}

i64 Device::wait(const Tensor& fetched, void* into) {
  unseen_checks_ = false;
  if (capturing()) {
    call.refuse(
        "cannot be captured in a CUDA graph, as the size of a result depends on the data; "
        "pass that size as an argument");
  }
  if (const i64 bytes = fetched.rows * fetched.row_bytes()) {
    check(cudaMemcpyAsync(into, fetched.data, bytes, cudaMemcpyDeviceToHost, stream_));
  }
  Status status;
  check(cudaMemcpyAsync(&status, status_, sizeof(status), cudaMemcpyDeviceToHost, stream_));
  check(cudaStreamSynchronize(stream_));
  const Letter latest{{this_thread_number(), false, call.messages}, status.failure()};
  raise_own_errors(*mailbox_, status.failed() ? &latest : nullptr);
  return status.total;
}

void Device::raise_earlier_failure() {
  if (unseen_checks_ && !capturing()) wait();
}

// Launches the last kernel for up to kCount of the results. Returns how many it took.
template <int kCount>
i64 Device::settle(const Tensor* results, i64 count) {
  Results<kCount> taken;
  count = min<i64>(count, kCount);
  i64 bytes = 1;
  for (i64 index = 0; index < count; ++index) {
    taken.items[index] = {results[index].data,
                          results[index].numel() * bytes_of(results[index].dtype)};
    bytes += taken.items[index].bytes;
  }
  Mailbox* const mailbox = unseen_checks_ ? mailbox_ : nullptr;
  const Sender sender{this_thread_number(), capturing(), call.messages};
  unseen_checks_ = false;  // so that a failure is posted once
  const int blocks = min(blocks_for(ceil_div(bytes, 64)), 64);
  launch(Checks::No, settle_failure<kCount>, blocks, mailbox, sender, count, taken);
  return count;
}

void Device::finish() {
  if (!unseen_checks_) return;
  const TensorList held = call.held();
  Tensor* results = call.host_array<Tensor>(held.size);
  i64 count = 0;
  for (i64 index = call.argument_tensors(); index < held.size; ++index) {
    if (call.is_result(held[index])) results[count++] = held[index];
  }
  constexpr int kSome = kSmallParameterBytes / 16, kMany = kParameterBytes / 16;
  do {
    const i64 taken = count <= 8                             ? settle<8>(results, count)
                      : count <= kSome || !large_parameters_ ? settle<kSome>(results, count)
                                                             : settle<kMany>(results, count);
    results += taken;
    count -= taken;
  } while (count);
}

void run_on_device(Call& call, const char* const* messages, void (*run)(Call&, Device&)) {
  call.messages = messages;
  Device device(call);
  try {
    run(call, device);
  } catch (const std::exception&) {
    device.raise_earlier_failure();
    throw;
  }
  if (platform::raises_at_once()) device.raise_earlier_failure();
  device.finish();
  device.check(cudaGetLastError());
}

}  // namespace jf
