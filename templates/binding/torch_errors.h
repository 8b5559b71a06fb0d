// What torch 2.11's stable ABI lacks for errors. Each symbol is looked up when it is needed, so the
// library still loads into a torch that does not have it.
#pragma once

#include <cxxabi.h>
#include <dlfcn.h>
#include <stdint.h>

#include <stdexcept>
#include <string>
#include <typeinfo>

namespace jf {

// Why this thread's latest request to torch failed. Before 2.13, torch only logs that.
inline std::string torch_reason() {
  void* const get = dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace");
  return get ? reinterpret_cast<const char* (*)()>(get)() : "";
}

// Throws c10::OutOfMemoryError, which reaches Python as torch.OutOfMemoryError. That class adds
// nothing to c10::Error, whose own constructor fills in the object.
[[noreturn]] inline void raise_out_of_memory(const std::string& message) {
  struct SourceLocation {
    const char *function, *file;
    uint32_t line;
  };
  constexpr size_t kRoom = 1024;  // several times the size of a c10::Error
  void* const type = dlsym(RTLD_DEFAULT, "_ZTIN3c1016OutOfMemoryErrorE");
  void* const construct = dlsym(RTLD_DEFAULT,
                                "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_string"
                                "IcSt11char_traitsIcESaIcEEE");
  if (!type || !construct) throw std::runtime_error(message);
  void* const error = abi::__cxa_allocate_exception(kRoom);
  reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(construct)(
      error, {__func__, __FILE__, __LINE__}, message);
  abi::__cxa_throw(error, static_cast<std::type_info*>(type),
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace jf
