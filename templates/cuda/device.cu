#include <stdlib.h>

#include <stdexcept>
#include <utility>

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
constexpr i64 kFirstBlanks = 8;  // made with the status, so that a few counters cost no launch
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

JF_DEVICE_VARIABLE(mailbox_lock, unsigned);

template <int kBytes>
JF_KERNEL prepare_kernel(Preparations needed, u64* target, int count,
                         const __grid_constant__ Parcel<kBytes> parcel) {
  if (needed.status && thread_index() == 0) {
    Status fresh;
    fresh.mailbox_lock = &mailbox_lock;
    *needed.status = fresh;
  }
  for (i64 at = thread_index(); at < count; at += grid_threads()) target[at] = parcel.words[at];
  for (i64 at = thread_index(); at < needed.blank_count; at += grid_threads()) {
    needed.blanks[at] = kBlank;
  }
}

template <class Settling>
JF_KERNEL settle_kernel(Faults faults, const __grid_constant__ Settling settlement) {
  if (faults.earlier()) settlement.run(faults);
}

}  // namespace

// The binding has made the call's device the current one.
Device::Device(Call& call) : call(call), stream_(static_cast<cudaStream_t>(call.stream())) {
  const int index = index_of(call);
  int driver;
  check(open_device(index));
  if (is_stopping(index)) check(synchronize(index));
  raise_late_errors();
  check(cudaDriverGetVersion(&driver));
  processors_ = attribute(cudaDevAttrMultiProcessorCount);
  max_grid_ = attribute(cudaDevAttrMaxGridDimX);
  const int threads = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  most_blocks_ = min(processors_ * (threads / kThreads) * kWaves, max_grid_);
  large_parameters_ = driver >= kLargeParametersSince;
  adopt_tensors();
}

Device::~Device() { platform::release_all(); }

void Device::check(cudaError_t status) {
  if (status == cudaSuccess) return;
  unseen_checks_ = false;  // a failed check must not hide what a kernel did after it
  cudaGetLastError();  // or the next launch would report it again
  const std::string text = describe(index_of(call), status);
  if (is_stopping(index_of(call))) throw std::runtime_error(text);  // it names the op that failed
  call.refuse("%s", text.c_str());
}

int Device::attribute(cudaDeviceAttr which) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, index_of(call)));
  return value;
}

bool Device::capturing() {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream_, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

// A graph can be replayed after its checked() block has ended, when nobody would hear of a failure.
bool Device::recovers() { return is_in_checked_block() && !capturing(); }

void Device::adopt_tensors() {
  for (const TensorList held = call.held(); adopted_ < held.size; ++adopted_) {
    const Tensor& tensor = held[adopted_];
    const bool input = adopted_ < call.argument_tensors();
    const auto given = call.is_mutable(tensor) ? platform::Memory::Mutable : platform::Memory::Input;
    platform::adopt(tensor.data, tensor.numel() * bytes_of(tensor.dtype),
                    input ? given : platform::Memory::Fresh);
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

Atomic* Device::blank(i64 count, i64 spare) {
  if (blanks_end_ - blanks_ < count) {
    if (preparations_.blanks) send_uploads();
    preparations_.blank_count = count + (kExactAllocations ? 0 : spare);
    preparations_.blanks = blanks_ = scratch<Atomic>(preparations_.blank_count);
    blanks_end_ = blanks_ + preparations_.blank_count;
  }
  return (blanks_ += count) - count;
}

// Uploads gather in one buffer, so that all lists of a launch travel together.
void* Device::upload_bytes(const void* data, i64 bytes) {
  const i64 room = padded(bytes, 16);
  if (room > upload_room_) {
    if (pending_.bytes) send_uploads();
    upload_room_ = kExactAllocations ? room : max<i64>(padded(4 * room, 16), 8 << 10);
    pending_ = {scratch<char>(upload_room_), call.host_array<char>(upload_room_), 0};
  }
  memcpy(pending_.staged + pending_.bytes, data, bytes);
  memset(pending_.staged + pending_.bytes + bytes, 0, room - bytes);
  upload_room_ -= room;
  return pending_.target + (pending_.bytes += room) - room;
}

const void* Device::share_bytes(const void* data, i64 bytes) {
  for (const Shared* list = shared_; list; list = list->earlier) {
    const Upload& sent = list->upload;
    if (sent.bytes == bytes && memcmp(sent.staged, data, bytes) == 0) return sent.target;
  }
  char* const target = static_cast<char*>(upload_bytes(data, bytes));
  const Upload sent{target, pending_.staged + (target - pending_.target), bytes};
  shared_ = new (call.host_array<Shared>(1)) Shared{sent, shared_};
  return target;
}

// In the smallest parcel, of kBytes or more, that holds them.
template <int kBytes>
void Device::send(i64 bytes) {
  if constexpr (kBytes < kParameterBytes) {
    if (bytes > kBytes) return send<kBytes == 2048 ? kSmallParameterBytes : 2 * kBytes>(bytes);
  }
  Parcel<kBytes> parcel;
  if (bytes) memcpy(parcel.words, pending_.staged, bytes);
  const int blocks = blocks_for(max(bytes / 8, preparations_.blank_count / 4) + 1);
  launch_plain(prepare_kernel<kBytes>, blocks, std::exchange(preparations_, {}),
               reinterpret_cast<u64*>(pending_.target), int(bytes / 8), parcel);
  pending_ = {pending_.target + bytes, pending_.staged + bytes, pending_.bytes - bytes};
}

void Device::send_uploads() {
  while (pending_.bytes || preparations_.status || preparations_.blanks) {
    send<256>(min<i64>(pending_.bytes, large_parameters_ ? kParameterBytes : kSmallParameterBytes));
  }
}

void Device::release_held(const SmallSettlement& settlement) {
  if (held_) launch_held_(std::exchange(held_, nullptr), settlement);
}

Faults Device::prepare(Checks checks) {
  release_held();
  if (!status_) {
    preparations_.status = status_ = scratch<Status>(1);
    if (!kExactAllocations && !blanks_) blanks_ = blank(kFirstBlanks);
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
  if (bytes) check(cudaMemsetAsync(data, byte, bytes, stream()));
}

i64 Device::wait(const Tensor& fetched, void* into) {
  unseen_checks_ = false;
  if (capturing()) {
    call.refuse(
        "cannot be captured in a CUDA graph, as the size of a result depends on the data; "
        "pass that size as an argument");
  }
  release_held();
  if (const i64 bytes = fetched.rows * fetched.row_bytes()) {
    check(cudaMemcpyAsync(into, fetched.data, bytes, cudaMemcpyDeviceToHost, stream_));
  }
  Status status;
  check(cudaMemcpyAsync(&status, status_, sizeof(status), cudaMemcpyDeviceToHost, stream_));
  check(cudaStreamSynchronize(stream_));
  const Letter latest{call.messages, status.failure()};
  raise_late_errors(status.failed() ? &latest : nullptr);
  return status.total;
}

void Device::raise_earlier_failure() {
  if (unseen_checks_ && !capturing()) wait();
}

// Takes as many of the results as fit. Only the first settlement posts the failure.
template <class Settling>
Settling Device::settlement_of(TensorList& results) {
  Settling taken{nullptr, call.messages, {}, int(min<i64>(results.size, Settling::kResults))};
  if (std::exchange(unseen_checks_, false)) {
    if (recovers()) {
      check(mailbox_of_block(index_of(call), &taken.mailbox));
    } else {
      taken.mailbox = mailbox_for_stopping(index_of(call));
      check(share_messages(call.messages, &taken.last_words.messages));
      taken.last_words.text = scratch<char>(LastWords::kRoom);
    }
  }
  for (int index = 0; index < taken.count; ++index) {
    const Tensor& result = results[index];
    taken.results[index] = {result.data, result.numel() * bytes_of(result.dtype)};
  }
  results.items += taken.count;
  results.size -= taken.count;
  return taken;
}

template <class Settling>
void Device::settle(TensorList& results) {
  const Settling taken = settlement_of<Settling>(results);
  i64 bytes = 1;
  for (int index = 0; index < taken.count; ++index) bytes += taken.results[index].bytes;
  launch(Checks::No, settle_kernel<Settling>, min(blocks_for(ceil_div(bytes, 64)), 64), taken);
}

TensorList Device::results() const {
  const TensorList held = call.held();
  Tensor* const items = call.host_array<Tensor>(held.size);
  TensorList results{items, 0, true};
  for (i64 index = call.argument_tensors(); index < held.size; ++index) {
    if (call.is_result(held[index])) items[results.size++] = held[index];
  }
  return results;
}

void Device::finish() {
  if (!unseen_checks_) return release_held();
  TensorList results = recovers() ? this->results() : TensorList{};
  using Some = Settlement<kSmallParameterBytes / 16>;
  using Many = Settlement<kParameterBytes / 16>;
  if (results.size <= SmallSettlement::kResults) {
    return held_ ? release_held(settlement_of<SmallSettlement>(results))
                 : settle<SmallSettlement>(results);
  }
  while (results.size) {
    results.size <= Some::kResults || !large_parameters_ ? settle<Some>(results)
                                                         : settle<Many>(results);
  }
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
