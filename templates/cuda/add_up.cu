#include "cuda/add_up.cuh"

#include "include/add_up.h"

namespace jf {
namespace {

JF_KERNEL add_up_kernel(Faults faults, Addition add) {
  if (faults.earlier()) return;
  for (i64 at = thread_index(); at < add.count; at += grid_threads()) add(at);
}

}  // namespace

void add_up(Device& device, TensorList target, TensorList first, TensorList second) {
  for_each_addition(target, first, second, [&](const Addition& add) {
    device.launch(Checks::No, add_up_kernel, device.blocks_for(add.count), add);
  });
}

}  // namespace jf
