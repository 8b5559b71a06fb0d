// The kernel of a step that computes on rows. The Step is generated, and has
//   template <class Format> void run(const Team&, i64 iteration)
#pragma once

#include "cuda/rows/team.cuh"

namespace jf::teams {

template <class Step, class Format, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    rows_kernel(Faults faults, const __grid_constant__ Step step, const __grid_constant__ Job job) {
  if (faults.earlier()) return;
  int phase = job.phase;
  i64 units = job.iterations;
  if (phase != Job::kUncut) {
    if (*job.listed <= Atomic(job.capacity)) {
      units = i64(*job.listed);
    } else if (phase == job.last_phase) {
      phase = Job::kUncut;  // long ranges overlap, so there is work for all even without pieces
    } else {
      return;
    }
  }
#pragma unroll 1
  for (i64 unit = thread_index() >> job.team_bits; unit < units;
       unit += grid_threads() >> job.team_bits) {
    const Piece piece = phase == Job::kUncut ? Piece{unit, 0, 1} : job.pieces[unit];
    const int number = phase == Job::kUncut ? 0 : int(unit) - piece.first;
    if (number && phase == job.last_phase && !job.inner_stores) continue;
    step.template run<Format>(Team(job, phase, number, piece.first, piece.count), piece.iteration);
  }
}

template <class Step>
void launch_phases(Device& device, void (*kernel)(Faults, Step, Job), const Step& step, Plan plan) {
  Job& job = plan.job;
  device.launch(Checks::No, kernel, plan.blocks, step, job);
  job.team_bits = kWarpBits;
  for (job.phase = 0; job.capacity && job.phase <= job.last_phase; ++job.phase) {
    device.launch(Checks::No, kernel, plan.blocks_of_phases, step, job);
  }
}

// Runs the first format that suits. kBlocks is how many blocks must fit a multiprocessor.
template <int kBlocks, class Format, class... Others, class Step>
void launch(Device& device, const Step& step, const Work& work, Fit fit) {
  if constexpr (sizeof...(Others) > 0) {
    if (!Format::suits(fit)) return launch<kBlocks, Others...>(device, step, work, fit);
  }
  launch_phases(device, rows_kernel<Step, Format, kBlocks>, step,
                plan(device, work, Format::kSize, sizeof(typename Format::Real)));
}

}  // namespace jf::teams
