// jf::Call on top of LibTorch's stable ABI: the only code that touches torch's tensors.
#include <stdarg.h>
#include <stdlib.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "binding/arena.h"
#include "binding/library.h"
#include "binding/messages.h"
#include "binding/overlap.h"
#include "binding/torch_errors.h"
#include "include/device_scope.h"

namespace jf {
namespace {

namespace boxing = torch::stable::detail;

#ifdef JF_CUDA_TENSORS
const int32_t kDeviceType = aoti_torch_device_type_cuda();
constexpr char kDeviceName[] = "a CUDA device", kDispatchKey[] = "CUDA";
constexpr bool kDefinesOps = false;
#else
const int32_t kDeviceType = aoti_torch_device_type_cpu();
constexpr char kDeviceName[] = "the CPU", kDispatchKey[] = "CPU";
constexpr bool kDefinesOps = true;  // with the CPU's kernels or the emulator's
#endif

const int32_t kStrided = aoti_torch_layout_strided();

#define JF_TORCH_DTYPE(enumerator, name, bytes) aoti_torch_dtype_##name(),
const int32_t kTorchDTypes[] = {JF_DTYPES(JF_TORCH_DTYPE)};
#undef JF_TORCH_DTYPE
constexpr int kDTypeCount = std::size(kTorchDTypes);

// Takes the value out of an optional's box, and frees the box.
Maybe<u64> unbox(const Parameter& parameter, StableIValue value) {
  if (!parameter.optional) return {value, true};
  const auto inner = boxing::to<std::optional<StableIValue>>(value);
  return {inner.value_or(0), inner.has_value()};
}

class Invocation final : public Call {
 public:
  Invocation(const Signature& signature, StableIValue* stack)
      : signature(signature), stack_(stack) {}

  ~Invocation() {
    for (i64 index = 0; index < count; ++index) {
      if (handles[index]) aoti_torch_delete_tensor_object(handles[index]);
    }
  }

  // Every tensor is taken over before any is looked at, so that a refusal leaks none.
  void take_arguments() {
    arguments_ = host_array<Argument>(signature.parameter_count);
    for (int index = 0; index < signature.parameter_count; ++index) {
      take(signature.parameters[index], stack_[index], arguments_[index]);
    }
    argument_tensors_ = count;
  }

  // Before inspect_arguments(), which replaces a strided tensor by a copy.
  void claim_mutables() {
    for_each_taken([&](i64 index, const Parameter& parameter, i64) {
      if (!parameter.is_mutable) return;
      check_device(handles[index], parameter, -1);
      bool contiguous;
      void* data;  // asking for it ends a lazy clone's sharing, and so may move all its views
      check(aoti_torch_is_contiguous(handles[index], &contiguous));
      if (!contiguous) refuse_tensor(parameter, -1, "is updated in place, so it must be contiguous");
      check(torch_get_mutable_data_ptr(handles[index], &data));
    });
    for_each_taken([&](i64 index, const Parameter& parameter, i64) {
      if (!parameter.is_mutable) return;
      const Footprint own(handles[index]);
      for_each_taken([&](i64 at, const Parameter& other, i64 item) {
        if (at == index || !own.overlaps(Footprint(handles[at]))) return;
        refuse_tensor(parameter, -1,
                      "is updated in place, so it must not overlap " + label_of(other, item));
      });
    });
  }

  // The stable ABI tells which tensor it is only in that resolving it makes a copy.
  [[noreturn]] void refuse_lazy_tensor() {
    for_each_taken([&](i64 index, const Parameter& parameter, i64 item) {
      const Footprint before(handles[index]);
      resolve(index, "aten::resolve_neg");
      resolve(index, "aten::resolve_conj");
      if (Footprint(handles[index]).begin == before.begin) return;
      refuse_tensor(parameter, item,
                    parameter.is_mutable
                        ? "is updated in place, so it must not be lazily negated or conjugated"
                        : "is lazily negated or conjugated; call resolve_neg() or resolve_conj()");
    });
    refuse("a tensor is lazily negated or conjugated; call resolve_neg() or resolve_conj()");
  }

  void inspect_arguments() {
    i64 next = 0;
    for (int index = 0; index < signature.parameter_count; ++index) {
      const Parameter& parameter = signature.parameters[index];
      Argument& argument = arguments_[index];
      if (parameter.type == Type::Tensor && argument.tensor.present) {
        argument.tensor = inspect(next++, parameter, -1);
      } else if (parameter.type == Type::HostTensor) {
        argument.ints = read_on_host(next++, parameter);
      } else if (parameter.type == Type::Tensors) {
        argument.tensors = list_of_tensors(
            argument.tensors.size, [&](i64 item) { return inspect(next++, parameter, item); });
      }
    }
  }

  Tensor create(DType dtype, const i64* sizes, i64 dim) {
    const i64 index = hold(nullptr);
    handles[index] = empty(dtype, sizes, dim);
    return describe(index, dtype);
  }

  // This is what torch.randint(0, 2**63 - 1, (1,)) does, so a seed gives the same key in Python.
  void draw(int index) {
    const Tensor key = arguments_[index].tensor = allocate(DType::Int64, {1});
    argument_tensors_ = count;
    AtenTensorHandle own;
    check(aoti_torch_new_tensor_handle(handles[key.handle], &own));
    StableIValue stack[] = {boxing::from(own), boxing::from(int64_t{0}),
                            boxing::from(std::optional<int64_t>(INT64_MAX)),
                            boxing::from(std::nullopt)};
    check(torch_call_dispatcher("aten::random_", "from", stack, TORCH_ABI_VERSION));
    aoti_torch_delete_tensor_object(boxing::to<AtenTensorHandle>(stack[0]));
  }

  void add_result(const TensorList& items, bool is_list) {
    if (!results_) results_ = host_array<Result>(signature.result_count);
    results_[result_count_++] = {items, is_list};
    for (i64 index = 0; index < items.size; ++index) given[items[index].handle] = true;
  }

  void return_results() {
    for (int index = 0; index < result_count_; ++index) {
      const auto [items, is_list] = results_[index];
      if (is_list) {
        StableListHandle list;
        check(torch_new_list_reserve_size(items.size, &list));
        for (i64 item = 0; item < items.size; ++item) {
          check(torch_list_push_back(list, boxing::from(release(items[item]))));
        }
        stack_[index] = boxing::from(list);
      } else if (!signature.optional_results[index]) {
        stack_[index] = boxing::from(release(items[0]));
      } else {
        stack_[index] = boxing::from(items.size ? std::optional(release(items[0])) : std::nullopt);
      }
    }
  }

  void check(AOTITorchError status) const {
    if (status == AOTI_TORCH_SUCCESS) return;
    const std::string reason = torch_reason();
    refuse("torch refused a request about a tensor%s%s", reason.empty() ? "" : ": ",
           reason.c_str());
  }

  const Signature& signature;
  Arena arena;
  // One entry for each tensor that the call holds.
  AtenTensorHandle* handles = nullptr;
  Tensor* tensors = nullptr;
  bool* given = nullptr;
  i64 count = 0;

 private:
  struct Result {
    TensorList items;
    bool is_list;
  };

  template <class T>
  void grow(T*& items) {
    T* larger = host_array<T>(capacity_);
    if (count) memcpy(larger, items, count * sizeof(T));
    items = larger;
  }

  void reserve(i64 more) {
    if (count + more <= capacity_) return;
    capacity_ = max<i64>(2 * (count + more), 24);
    grow(handles);
    grow(tensors);
    grow(given);
  }

  i64 hold(AtenTensorHandle handle) {
    reserve(1);
    handles[count] = handle;
    tensors[count] = {};
    given[count] = false;
    return count++;
  }

  AtenTensorHandle release(const Tensor& tensor) {
    return std::exchange(handles[tensor.handle], nullptr);
  }

  template <class Use>
  void drain(StableIValue boxed_list, Use use) {
    const auto list = boxing::to<StableListHandle>(boxed_list);
    size_t size;
    check(torch_list_size(list, &size));
    for (size_t index = 0; index < size; ++index) {
      StableIValue item;
      check(torch_list_get_item(list, index, &item));
      use(index, size, item);
    }
    torch_delete_list(list);
  }

  void take(const Parameter& parameter, StableIValue boxed_value, Argument& argument) {
    const auto [value, present] = unbox(parameter, boxed_value);
    memset(static_cast<void*>(&argument), 0, sizeof(argument));
    if (!present) return;
    switch (parameter.type) {
      case Type::Tensor:
        argument.tensor.present = take_tensor(parameter, boxing::to<AtenTensorHandle>(value));
        break;
      case Type::HostTensor:
        hold(boxing::to<AtenTensorHandle>(value));
        break;
      case Type::Tensors:
        drain(value, [&](size_t index, size_t size, StableIValue item) {
          if (index == 0) reserve(argument.tensors.size = size);
          hold(boxing::to<AtenTensorHandle>(item));
        });
        break;
      case Type::Ints:
        drain(value, [&](size_t index, size_t size, StableIValue item) {
          if (index == 0) argument.ints = {host_array<i64>(size), i64(size), true};
          const_cast<i64*>(argument.ints.items)[index] = boxing::to<int64_t>(item);
        });
        break;
      case Type::Bool:
        argument.scalar = {boxing::to<bool>(value), true};
        break;
      default:
        argument.scalar = {value, true};
    }
  }

  static i64 tensors_taken(const Parameter& parameter, const Argument& argument) {
    if (parameter.type == Type::Tensors) return argument.tensors.size;
    if (parameter.type == Type::Tensor) return argument.tensor.present;
    return parameter.type == Type::HostTensor;
  }

  // Calls `use(index, parameter, item)`, where the item is -1 outside a list.
  template <class Use>
  void for_each_taken(Use use) const {
    i64 next = 0;
    for (int index = 0; index < signature.parameter_count; ++index) {
      const Parameter& parameter = signature.parameters[index];
      for (i64 item = 0; item < tensors_taken(parameter, arguments_[index]); ++item) {
        use(next++, parameter, parameter.type == Type::Tensors ? item : -1);
      }
    }
  }

  // C++ callers pass an undefined tensor for an absent one.
  bool take_tensor(const Parameter& parameter, AtenTensorHandle handle) {
    bool defined = true;
    if (parameter.optional) aoti_torch_is_defined(handle, &defined);
    defined ? void(hold(handle)) : void(aoti_torch_delete_tensor_object(handle));
    return defined;
  }

  static std::string label_of(const Parameter& parameter, i64 item) {
    return parameter.name + (item < 0 ? "" : "[" + std::to_string(item) + "]");
  }

  [[noreturn]] void refuse_tensor(const Parameter& parameter, i64 item, std::string why) const {
    refuse("%s %s", label_of(parameter, item).c_str(), why.c_str());
  }

  void check_device(AtenTensorHandle handle, const Parameter& parameter, i64 item) {
    bool defined;
    int32_t layout, type;
    check(aoti_torch_is_defined(handle, &defined));
    if (!defined) refuse_tensor(parameter, item, "is undefined");
    check(aoti_torch_get_device_type(handle, &type));
    if (type != kDeviceType) {
      refuse_tensor(parameter, item, std::string("must be on ") + kDeviceName + ", like the call");
    }
    check(aoti_torch_get_layout(handle, &layout));
    if (layout != kStrided) refuse_tensor(parameter, item, "must be dense, with a strided layout");
#ifdef JF_CUDA_TENSORS
    int32_t index;
    check(aoti_torch_get_device_index(handle, &index));
    if (device_index_ < 0) device_index_ = index;
    if (index != device_index_) {
      refuse_tensor(parameter, item,
                    "is on cuda:" + std::to_string(index) +
                        ", but the call is on cuda:" + std::to_string(device_index_));
    }
#endif
  }

  Tensor inspect(i64 index, const Parameter& parameter, i64 item) {
    check_device(handles[index], parameter, item);
    int32_t code;
    check(aoti_torch_get_dtype(handles[index], &code));
    const int32_t* found = std::find(kTorchDTypes, kTorchDTypes + kDTypeCount, code);
    if (found == kTorchDTypes + kDTypeCount) {
      std::array<DType, kDTypeCount> all;
      for (int dtype = 0; dtype < kDTypeCount; ++dtype) all[dtype] = DType(dtype);
      refuse_tensor(parameter, item, "has none of the dtypes " + listing(all.begin(), all.end()));
    }
    const DType dtype = DType(found - kTorchDTypes);
    // The dispatcher resolves lazy negation and conjugation everywhere but inside a Tensor[]?.
    if (parameter.type == Type::Tensors && parameter.optional) {
      resolve(index, "aten::resolve_neg");
      if (real_part(dtype) != dtype) resolve(index, "aten::resolve_conj");
    }
    bool contiguous;
    check(aoti_torch_is_contiguous(handles[index], &contiguous));
    Tensor tensor = describe(index, dtype);
    if (tensor.numel() && !tensor.data) refuse_tensor(parameter, item, "has no storage");
    if (!contiguous || uintptr_t(tensor.data) & (bytes_of(dtype) - 1)) {
      if (parameter.is_mutable) {
        refuse_tensor(parameter, item, "is updated in place, so it must be aligned to its elements");
      }
      const AtenTensorHandle original = handles[index],
                             copy = empty(dtype, tensor.sizes, tensor.dim);
      handles[index] = copy;
      const AOTITorchError status = aoti_torch_copy_(copy, original, false);
      aoti_torch_delete_tensor_object(original);
      check(status);
      tensor = describe(index, dtype);
    }
    return tensor;
  }

  // A tensor that is on the device after all is copied, which waits for the device.
  Ints read_on_host(i64 index, const Parameter& parameter) {
    bool defined, contiguous;
    int32_t code, type, layout;
    i64 dim, *sizes, stride = 1;
    check(aoti_torch_is_defined(handles[index], &defined));
    if (!defined) refuse_tensor(parameter, -1, "is undefined");
    check(aoti_torch_get_layout(handles[index], &layout));
    if (layout != kStrided) refuse_tensor(parameter, -1, "must be dense, with a strided layout");
    check(aoti_torch_get_dtype(handles[index], &code) | aoti_torch_get_dim(handles[index], &dim) |
          aoti_torch_get_device_type(handles[index], &type) |
          aoti_torch_is_contiguous(handles[index], &contiguous) |
          aoti_torch_get_sizes(handles[index], &sizes));
    const bool narrow = code == kTorchDTypes[int(DType::Int32)];
    if (dim != 1 || (!narrow && code != kTorchDTypes[int(DType::Int64)])) {
      refuse_tensor(parameter, -1, "must have one dimension, and dtype int32 or int64");
    }
    const i64 size = sizes[0], bytes = narrow ? 4 : 8;
    i64* const values = host_array<i64>(size);
    if (const int32_t cpu = aoti_torch_device_type_cpu(); type != cpu || !contiguous) {
      AtenTensorHandle copy;
      check(aoti_torch_empty_strided(1, &size, &stride, code, cpu, -1, &copy));
      const AOTITorchError status = aoti_torch_copy_(copy, handles[index], false);
      aoti_torch_delete_tensor_object(std::exchange(handles[index], copy));
      check(status);
    }
    const void* data;
    check(torch_get_const_data_ptr(handles[index], &data));
    if (size && !data) refuse_tensor(parameter, -1, "has no storage");
    for (i64 k = 0; k < size; ++k) {
      int32_t half;
      memcpy(narrow ? static_cast<void*>(&half) : values + k,
             static_cast<const char*>(data) + k * bytes, bytes);
      if (narrow) values[k] = half;
    }
    return {values, size, size > 0};
  }

  void resolve(i64 index, const char* op) {
    StableIValue value = boxing::from(std::exchange(handles[index], nullptr));
    check(torch_call_dispatcher(op, "", &value, TORCH_ABI_VERSION));
    handles[index] = boxing::to<AtenTensorHandle>(value);
  }

  Tensor describe(i64 index, DType dtype) {
    i64 dim, *sizes;
    const void* data;
    check(aoti_torch_get_dim(handles[index], &dim) | aoti_torch_get_sizes(handles[index], &sizes) |
          torch_get_const_data_ptr(handles[index], &data));
    if (dim > INT16_MAX) refuse("a tensor has %ld dimensions, which is too many", dim);
    i64 width = 1;
    for (i64 d = 1; d < dim; ++d) width = saturating_mul(width, sizes[d]);
    char* start = static_cast<char*>(const_cast<void*>(data));
    const i64 rows = dim ? sizes[0] : 1;
    // Kernels may pass an empty tensor's address to memcpy, which must not be given a null pointer.
    alignas(64) static char nothing;
    if (!start && (rows == 0 || width == 0)) start = &nothing;
    return tensors[index] = {start,          sizes,        rows,  width, width,
                             int32_t(index), int16_t(dim), dtype, true};
  }

  AtenTensorHandle empty(DType dtype, const i64* sizes, i64 dim) {
    i64 few[8], *strides = dim <= 8 ? few : host_array<i64>(dim);
    i64 stride = 1, bytes = bytes_of(dtype);
    for (i64 d = dim - 1; d >= 0; --d) {
      strides[d] = stride;
      stride = saturating_mul(stride, max<i64>(sizes[d], 1));
      bytes = saturating_mul(bytes, sizes[d]);
    }
    if (bytes == INT64_MAX) refuse("cannot allocate a tensor whose size overflows 64 bits");
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(dim, sizes, strides, kTorchDTypes[int(dtype)], kDeviceType,
                                 device_index_, &handle) != AOTI_TORCH_SUCCESS) {
      refuse_allocation("a tensor of " + std::to_string(bytes) + " bytes");
    }
    return handle;
  }

  // An allocation also fails on a device that some kernel has broken, which freeing cannot mend.
  [[noreturn]] void refuse_allocation(const std::string& what) const {
    const std::string reason = torch_reason();
    if (reason.empty()) out_of_memory((what + ", unless torch has logged another reason").c_str());
    for (const char* words : {"out of memory", "can't allocate memory", "not enough memory"}) {
      if (reason.find(words) != std::string::npos) out_of_memory((what + ": " + reason).c_str());
    }
    refuse("cannot allocate %s: %s", what.c_str(), reason.c_str());
  }

  StableIValue* stack_;
  i64 capacity_ = 0;
  Result* results_ = nullptr;
  int result_count_ = 0;
};

Invocation& self(Call* call) { return *static_cast<Invocation*>(call); }
const Invocation& self(const Call* call) { return *static_cast<const Invocation*>(call); }

}  // namespace

DeviceScope::DeviceScope([[maybe_unused]] int index) {
#ifdef JF_CUDA_TENSORS
  DeviceGuardHandle guard;
  if (aoti_torch_create_device_guard(index, &guard) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch cannot use cuda:" + std::to_string(index) + ". " +
                             torch_reason());
  }
  guard_ = guard;
#endif
}

DeviceScope::~DeviceScope() {
  if (guard_) aoti_torch_delete_device_guard(static_cast<DeviceGuardHandle>(guard_));
}

// When jagforge.load() replaces the kernels of a loaded file, it lists the ops that exist already.
static bool is_defined(const char* op) {
  const char* const names = getenv("JAGFORGE_INTERNAL_DEFINED");
  return names && strstr(names, (std::string(" ") + op + " ").c_str());
}

// Tags came to the stable ABI in torch 2.12, so they are looked up. Without them, the package's
// _compile_cache.py tells Inductor instead.
static void define(TorchLibraryHandle library, const Definition& op) {
  using Define = AOTITorchError (*)(TorchLibraryHandle, const char*, const int32_t*, int32_t);
  void* const with_tags = dlsym(RTLD_DEFAULT, "torch_library_def_with_tags");
  void* const unsafe = dlsym(RTLD_DEFAULT, "torch_tag_cudagraph_unsafe");
  AOTITorchError status;
  if (op.capturable || !with_tags || !unsafe) {
    status = aoti_torch_library_def(library, op.schema);
  } else {
    const int32_t tag = reinterpret_cast<int32_t (*)()>(unsafe)();
    status = reinterpret_cast<Define>(with_tags)(library, op.schema, &tag, 1);
  }
  if (status != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(std::string("torch cannot define ") + op.name + ". " + torch_reason());
  }
}

bool register_ops(const char* space, std::initializer_list<Definition> ops) {
  using Library = boxing::StableLibrary;  // what it registers lasts only as long as it does
  if (kDefinesOps) {
    TorchLibraryHandle fragment = nullptr;  // a StableLibrary would hide its handle
    aoti_torch_library_init_fragment(space, __FILE__, __LINE__, &fragment);
    static const std::unique_ptr<TorchLibraryOpaque, decltype(&aoti_torch_delete_library_object)>
        schemas(fragment, aoti_torch_delete_library_object);
    static Library any_device(Library::Kind::IMPL, space, "CompositeExplicitAutograd", __FILE__,
                              __LINE__);
    static Library negated(Library::Kind::IMPL, space, "Negative", __FILE__, __LINE__);
    static Library conjugated(Library::Kind::IMPL, space, "Conjugate", __FILE__, __LINE__);
    for (const Definition& op : ops) {
      if (!is_defined(op.name)) define(schemas.get(), op);
      // A call whose lists are all empty has no tensor to choose a device by.
      if (!op.always_has_tensor) any_device.impl(op.name, op.kernel);
      if (op.on_lazy) negated.impl(op.name, op.on_lazy);
      if (op.on_lazy) conjugated.impl(op.name, op.on_lazy);
    }
  }
  static Library kernels(Library::Kind::IMPL, space, kDispatchKey, __FILE__, __LINE__);
  for (const Definition& op : ops) kernels.impl(op.name, op.kernel);
  return true;
}

void invoke(const Signature& signature, StableIValue* stack) {
  Invocation call(signature, stack);
  call.take_arguments();
  if (signature.updates) call.claim_mutables();
  call.inspect_arguments();
  const DeviceScope scope(call.device_index());
  signature.enter(call);
  call.return_results();
}

void refuse_lazy(const Signature& signature, StableIValue* stack) {
  Invocation call(signature, stack);
  call.take_arguments();
  call.refuse_lazy_tensor();
}

int thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void run_in_parallel(i64 tasks, void (*run)(i64, i64, void*), void* context) {
  if (torch_parallel_for(0, tasks, 1, run, context) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch could not start its threads");
  }
}

void Call::draw_key(int index) { self(this).draw(index); }

void Call::refuse(const char* format, ...) const {
  char text[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof(text), format, values);
  va_end(values);
  throw std::runtime_error(std::string(self(this).signature.name) + ": " + text);
}

void Call::out_of_memory(const char* what) const {
  raise_out_of_memory(std::string(self(this).signature.name) + ": out of memory: cannot allocate " +
                      what);
}

void Call::require_dtype(const char* name, const Tensor& tensor,
                         std::initializer_list<DType> allowed) const {
  if (tensor.present && std::find(allowed.begin(), allowed.end(), tensor.dtype) == allowed.end()) {
    refuse("%s has dtype %s, but must be %s", name, name_of(tensor.dtype),
           listing(allowed.begin(), allowed.end()).c_str());
  }
}

void Call::require_dtype(const char* name, const TensorList& list,
                         std::initializer_list<DType> allowed) const {
  for (i64 index = 0; index < list.size; ++index) {
    if (std::find(allowed.begin(), allowed.end(), list[index].dtype) != allowed.end()) continue;
    const std::string item = std::string(name) + "[" + std::to_string(index) + "]";
    require_dtype(item.c_str(), list[index], allowed);
  }
}

Tensor Call::allocate(DType dtype, std::initializer_list<Extent> shape) {
  i64 dim = 0;
  for (const Extent& extent : shape) dim += extent.list.size;
  i64 few[8], *const sizes = dim <= 8 ? few : host_array<i64>(dim), *next = sizes;
  for (const auto& [size, list] : shape) {
    next = std::copy_n(list.present ? list.items : &size, list.size, next);
  }
  const Tensor tensor = self(this).create(dtype, sizes, dim);
#ifndef JF_CUDA_TENSORS
  prefer_huge_pages(tensor.data, tensor.numel() * bytes_of(dtype));
#endif
  return tensor;
}

void* Call::host_memory(i64 count, i64 bytes_each) {
  void* memory = self(this).arena.take(saturating_mul(count, bytes_each));
  if (memory) return memory;
  out_of_memory(
      (std::to_string(count) + " times " + std::to_string(bytes_each) + " bytes").c_str());
}

TensorList Call::split(const Tensor& whole, const Ints& rows, const Ints& widths,
                       bool side_by_side) {
  const i64 all_widths = side_by_side ? sum(widths) : 0, bytes = bytes_of(whole.dtype);
  i64 offset = 0;
  return list_of_tensors(rows.size, [&](i64 index) {
    Tensor part = whole;
    part.data += offset * bytes;
    part.rows = rows[index];
    part.width = widths[index];
    part.stride = side_by_side && part.rows ? all_widths : part.width;
    offset += side_by_side && part.rows ? part.width : part.numel();
    return part;
  });
}

void Call::give(const Tensor& result) {
  self(this).add_result(list_of_tensors(result.present, [&](i64) { return result; }), false);
}

void Call::give(const TensorList& results) { self(this).add_result(results, true); }

void Call::give_as_list(std::initializer_list<Tensor> results) {
  Tensor* const items = host_array<Tensor>(results.size());
  const auto present = [](const Tensor& result) { return result.present; };
  give(TensorList{items, std::copy_if(results.begin(), results.end(), items, present) - items,
                  true});
}

void* Call::stream() const {
  void* stream = nullptr;
#ifdef JF_CUDA_TENSORS
  self(this).check(aoti_torch_get_current_cuda_stream(device_index_, &stream));
#endif
  return stream;
}

TensorList Call::held() const { return {self(this).tensors, self(this).count, true}; }

bool Call::is_result(const Tensor& tensor) const { return self(this).given[tensor.handle]; }

bool Call::is_mutable(const Tensor& tensor) const {
  const Signature& signature = self(this).signature;
  for (int index = 0; signature.updates && index < signature.parameter_count; ++index) {
    if (!signature.parameters[index].is_mutable) continue;
    if (this->tensor(index).present && this->tensor(index).handle == tensor.handle) return true;
  }
  return false;
}

}  // namespace jf
