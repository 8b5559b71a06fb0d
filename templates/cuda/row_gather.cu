#include "cuda/row_gather.cuh"

namespace jf {

GatherPlan plan_gather(Device& device, TensorList targets, TensorList sources) {
  GatherJob* const jobs = device.call.host_array<GatherJob>(targets.size);
  i64 picks = 0;
  for (i64 group = 0; group < targets.size; ++group) {
    const Tensor &target = targets[group], &source = sources[group];
    const i64 bytes = target.rows ? target.row_bytes() : 0;
    const int word = word_bytes(uintptr_t(target.data), uintptr_t(source.data), bytes,
                                target.stride_bytes(), source.stride_bytes());
    const i64 words = max<i64>(bytes / word, 1);
    jobs[group] = {target.data,
                   source.data,
                   target.stride_bytes() / word,
                   source.stride_bytes() / word,
                   picks,
                   target.rows * words,
                   Divider(words),
                   word,
                   bytes > 0};
    picks = saturating_add(picks, target.rows);
  }
  if (picks == 0) return {};
  return {device.upload(jobs, targets.size),
          cut_tiles(device, targets.size, [&](i64 group) { return jobs[group].items; })};
}

}  // namespace jf
