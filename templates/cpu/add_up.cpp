#include "cpu/add_up.h"

#include "include/add_up.h"

namespace jf {

void add_up(Device& device, TensorList target, TensorList first, TensorList second) {
  for_each_addition(target, first, second, [&](const Addition& shared) {
    device.run(device.tasks_for(shared.count * 8), [&](const Task& task) {
      const Addition add = shared;
      const i64 begin = task.first(add.count), end = task.last(add.count);
      const auto is_float = [](auto& array) { return array.dtype == DType::Float32; };
      if (is_float(add.target) && is_float(add.terms[0]) && is_float(add.terms[1])) {
        const auto floats = [](auto& array) { return reinterpret_cast<float*>(array.data); };
        float *const to = floats(add.target), *a = floats(add.terms[0]), *b = floats(add.terms[1]);
        for (i64 at = begin; at < end; ++at) to[at] = a[at] + b[at];
      } else {
        for (i64 at = begin; at < end; ++at) add(at);
      }
    });
  });
}

}  // namespace jf
