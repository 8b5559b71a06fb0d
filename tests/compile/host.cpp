// A serving host with no Python: loads the libraries that it is given, and calls an op.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>
#include <dlfcn.h>

#include <iostream>

int main(int count, char** paths) {
  for (int index = 1; index < count; ++index) {
    if (!dlopen(paths[index], RTLD_NOW)) return std::cerr << dlerror() << "\n", 1;
  }
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("jagforge::invert_permute", "");
  for (const std::vector<int64_t>& order : {std::vector<int64_t>{2, 0, 1}, {0, 5}}) {
    std::vector<c10::IValue> stack{at::tensor(order)};
    try {
      op.callBoxed(&stack);
      std::cout << c10::IntArrayRef(stack[0].toTensor().const_data_ptr<int64_t>(), order.size());
    } catch (const std::exception& error) {
      std::cout << " " << error.what();
    }
  }
}
