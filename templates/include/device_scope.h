#pragma once

namespace jf {

// Makes a CUDA device the current one for as long as it lives. torch does the switching, for all
// CUDA runtimes in the process: unlike cudaSetDevice, it keeps a context that is already on that
// device, and creates none on the device to which it returns.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void* guard_ = nullptr;
};

}  // namespace jf
