// A CUDA device as the patterns see it during one call: scratch memory, uploads and launches.
#pragma once

#include <new>

#include "cuda/settlement.cuh"
#include "include/dispatch.h"

#define JF_ON_CPU 0

namespace jf {

// What must be on the device before the next launch, besides uploads.
struct Preparations {
  Status* status;
  Atomic* blanks;
  i64 blank_count;
};

// Whether a kernel runs any of the op's checks.
enum class Checks { No, Yes };

// The blocks of a launch, and the size of each.
struct Grid {
  dim3 blocks;
  int threads, shared_bytes;

  Grid(dim3 blocks, int threads = kThreads, int shared_bytes = 0)
      : blocks(blocks), threads(threads), shared_bytes(shared_bytes) {}
  Grid(int blocks) : Grid(dim3(blocks)) {}
};

class Device {
 public:
  // A step that only checks rides in a later launch: see validated().
  static constexpr bool kCarriesChecks = true;

  explicit Device(Call& call);
  Device(const Device&) = delete;
  ~Device();

  // Memory from torch's allocator, released with the call.
  void* memory(i64 count, i64 bytes_each);

  template <class T>
  T* scratch(i64 count) {
    return static_cast<T*>(memory(count, sizeof(T)));
  }

  // Words that are kBlank by the next launch. If it has too few left, it makes `spare` more, so that
  // later requests cost no launch.
  Atomic* blank(i64 count, i64 spare = 0);

  // A copy of host data, which is in place by the next launch.
  template <class T>
  const T* upload(const T* items, i64 count) {
    return static_cast<const T*>(upload_bytes(items, count * sizeof(T)));
  }

  // A list that several steps read is sent once.
  template <class T>
  Span<T> share(const Span<T>& list) {
    const void* const items = list.size ? share_bytes(list.items, list.size * sizeof(T)) : nullptr;
    return {static_cast<const T*>(items), list.size, list.present};
  }

  // Enough blocks for one item a thread, or for a few waves of the whole device.
  int blocks_for(i64 items, int threads = kThreads) const {
    return int(
        min<i64>(ceil_div(items, threads), min(most_blocks_ * kThreads / threads, max_grid_)));
  }

  // At most as many as start at once, if a multiprocessor holds `resident` of them.
  int one_wave(i64 blocks, int resident) const {
    return int(min<i64>(blocks, min(processors_ * resident, max_grid_)));
  }

  // Runs of whole granules, for at most `most_warps` warps.
  Spread spread(i64 items, i64 granule, i64 most_warps = INT64_MAX) const;

  template <class... Params, class... Args>
  void launch(Checks checks, void (*kernel)(Faults, Params...), Grid grid, const Args&... args) {
    const Faults faults = prepare(checks);
    launch_plain(kernel, grid, faults, Params(args)...);
  }

  // For a kernel that runs no checks, and runs its settlement after an earlier failure. The launch
  // is held back: if it proves to be the call's last, it saves one that would only settle.
  template <class... Params, class... Args>
  void launch_settling(void (*kernel)(Faults, SmallSettlement, Params...), Grid grid,
                       const Args&... args) {
    const Faults faults = prepare(Checks::No);
    const auto launch = [=, device = this](const SmallSettlement& settlement) {
      device->launch_plain(kernel, grid, faults, settlement, Params(args)...);
    };
    using Launch = std::remove_const_t<decltype(launch)>;
    held_ = new (call.host_array<Launch>(1)) Launch(launch);
    launch_held_ = [](const void* held, const SmallSettlement& settlement) {
      (*static_cast<const Launch*>(held))(settlement);
    };
  }

  // The next launch goes on with the work of the last: the earlier failure of the two is reported.
  void continue_launch() { --launches_; }

  int attribute(cudaDeviceAttr which);
  void fill(void* data, int byte, i64 bytes);
  void check(cudaError_t status);

  // Waits for the call's kernels, and raises their failure. Returns the total of the latest scan.
  // It can bring the elements of a tensor to the host on the way.
  i64 wait(const Tensor& fetched = {}, void* into = nullptr);

  // Has a kernel settle any failure that no wait has seen.
  void finish();

  // When the host refuses a call, a kernel may already have found an earlier fault.
  void raise_earlier_failure();

  // For work that does not go through launch().
  cudaStream_t stream() { return release_held(), stream_; }

  Call& call;

 private:
  struct Upload {
    char *target, *staged;
    i64 bytes;
  };

  struct Shared {
    Upload upload;
    const Shared* earlier;
  };

  template <class... Params>
  void launch_plain(void (*kernel)(Params...), Grid grid, const Params&... args) {
    JF_LAUNCH(kernel, grid.blocks, grid.threads, grid.shared_bytes, stream_, args...);
    check(cudaGetLastError());
  }

  // Sends what the launch needs, and numbers it.
  Faults prepare(Checks checks);
  void release_held(const SmallSettlement& settlement = {});
  bool capturing();
  bool recovers();
  void adopt_tensors();
  char* allocate(i64 bytes);
  void* upload_bytes(const void* data, i64 bytes);
  const void* share_bytes(const void* data, i64 bytes);
  void send_uploads();
  template <int kBytes>
  void send(i64 bytes);
  TensorList results() const;
  template <class Settling>
  Settling settlement_of(TensorList& results);
  template <class Settling>
  void settle(TensorList& results);

  cudaStream_t stream_;
  int processors_, max_grid_, most_blocks_;
  bool large_parameters_;
  Status* status_ = nullptr;
  Atomic launches_ = 0;
  bool unseen_checks_ = false;
  i64 adopted_ = 0;
  // Small requests are cut from a slab, as each one of torch's takes microseconds.
  char *slab_ = nullptr, *slab_end_ = nullptr;
  Upload pending_{};
  i64 upload_room_ = 0;
  const Shared* shared_ = nullptr;
  Preparations preparations_{};
  Atomic *blanks_ = nullptr, *blanks_end_ = nullptr;
  const void* held_ = nullptr;
  void (*launch_held_)(const void* held, const SmallSettlement& settlement);
};

inline Tensor temporary(Device& device, DType dtype, i64 count) {
  char* data = static_cast<char*>(device.memory(count, bytes_of(dtype)));
  return {data, nullptr, count, 1, 1, -1, 1, dtype, true};
}

void run_on_device(Call& call, const char* const* messages, void (*run)(Call&, Device&));

}  // namespace jf
