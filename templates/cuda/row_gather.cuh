// row_gather: pick k of group g is a row of sources[g], and becomes row k of targets[g].
//
// An item is one word of the output, so rows of any width keep all lanes busy. The lanes that
// share a row each compute its number; they read one address, which costs one access.
#pragma once

#include "cuda/tiles.cuh"

namespace jf {

struct GatherJob {
  char* target;
  const char* source;
  i64 target_stride, source_stride;  // in words
  i64 first_pick, items;
  Divider words_per_row;  // 1 for rows of no bytes, whose picks are still checked
  int word_bytes;
  bool copies;
};

struct GatherPlan {
  const GatherJob* jobs;
  Tiles tiles;
};

GatherPlan plan_gather(Device& device, TensorList targets, TensorList sources);

template <class Step>
JF_KERNEL row_gather_kernel(Faults faults, const __grid_constant__ Step step, GatherPlan plan) {
  if (faults.earlier()) return;
  plan.tiles.for_runs([&](i64 group, i64 first, i64 last) {
    const GatherJob job = plan.jobs[group];
    const auto hoisted = step.hoist(group);
    for (first += lane_index(); first < last; first += Tiles::kItems) {
      i64 to[Tiles::kRounds], from[Tiles::kRounds] = {};
#pragma unroll
      for (int k = 0; k < Tiles::kRounds; ++k) {
        const i64 item = first + k * kWarp, pick = job.words_per_row.div(item);
        const i64 column = item - pick * job.words_per_row.divisor;
        typename Step::Values values;
        to[k] = -1;
        if (item >= job.items) continue;
        if (!computed(faults, job.first_pick + pick, step, hoisted, values, group, pick)) continue;
        if (job.copies) to[k] = pick * job.target_stride + column;
        from[k] = values.row * job.source_stride + column;
      }
      with_word(job.word_bytes, [&](auto word) {
        using Word = decltype(word);
        Word words[Tiles::kRounds] = {};
#pragma unroll
        for (int k = 0; k < Tiles::kRounds; ++k) {
          if (to[k] >= 0) words[k] = reinterpret_cast<const Word*>(job.source)[from[k]];
        }
#pragma unroll
        for (int k = 0; k < Tiles::kRounds; ++k) {
          if (to[k] >= 0) reinterpret_cast<Word*>(job.target)[to[k]] = words[k];
        }
      });
    }
  });
}

template <class Step>
void row_gather(Device& device, const Step& step, TensorList targets, TensorList sources) {
  const GatherPlan plan = plan_gather(device, targets, sources);
  if (plan.tiles.spread.items == 0) return;
  device.launch(Checks::Yes, row_gather_kernel<Step>, plan.tiles.spread.blocks(), step, plan);
}

}  // namespace jf
