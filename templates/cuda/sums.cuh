// What both adjoints share. A unit is a row or a segment of a target; a pick is one of a source.
#pragma once

#include "cuda/sort.cuh"
#include "cuda/tiles.cuh"

namespace jf {

// One target and its source. Sizes are in real values, of which a complex element has two.
struct SumJob {
  char* target;
  const char* source;
  i64 target_stride, source_stride, width;
  i64 first_unit, first_pick, picks;
  i64 items;  // packs in the target
  Divider packs_per_row;
  DType real;
  bool packed;  // a pack is 16 bytes, not one value
};

struct SumPlan {
  const SumJob* jobs;
  Tiles tiles;
  SumJob first_job;  // segments have no other
  i64 units, picks, source_values;
  i64 most_picks;  // of one job
  // For segments: the rows before each unit and each pick. Otherwise, each is one row.
  const i64 *unit_starts, *pick_starts;
};

SumPlan plan_sums(Device& device, TensorList targets, TensorList sources);

// Adds each pick to its unit. Both are counted over all jobs.
void add_picks(Device& device, const SumPlan& plan, const Picks& picks);

}  // namespace jf
