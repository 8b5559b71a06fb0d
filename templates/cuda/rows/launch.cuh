// The kernels of a step that computes on rows. The Step is generated, and has
//   static constexpr bool kCuts: whether an iteration may be worth cutting
//   template <class Format> void run(const Team&, i64 iteration)
// A Clearing, also generated, has `Margins margins` and `void run()`, which clears them.
#pragma once

#include "cuda/margins.cuh"
#include "cuda/rows/memo.cuh"
#include "cuda/rows/reciprocals.cuh"

namespace jf::teams {

// How many blocks a multiprocessor's 64K registers hold, if a thread has so many.
template <int kRegisters>
constexpr int kResident = (64 << 10) / (kRegisters * kBlock);

struct NoClearing {
  JF_DEVICE void run() const {}
};

// Runs whole iterations. None of the code for phases is left in it.
template <class Step, class Format, int kRegisters>
__global__ void __launch_bounds__(kBlock, kResident<kRegisters>)
    rows_kernel(Faults faults, const __grid_constant__ Step step, const __grid_constant__ Job job) {
  if (faults.earlier()) return;
  JF_ROLLED for (i64 iteration = thread_in_grid() >> job.team_bits; iteration < job.iterations;
                 iteration += threads_in_grid() >> job.team_bits) {
    step.template run<Format>(Team(job, Task{iteration}), iteration);
  }
}

// Runs whole iterations, or the phases of those that were cut.
template <class Step, class Format, int kRegisters, class Clearing>
__global__ void __launch_bounds__(kBlock, kResident<kRegisters>)
    general_rows_kernel(Faults faults, const __grid_constant__ SmallSettlement settlement,
                        const __grid_constant__ Step step, const __grid_constant__ Job job,
                        const __grid_constant__ Clearing clearing) {
  if (faults.earlier()) return settlement.run(faults);
  if (job.in_phases) clearing.run();
  Task task{};
  JF_ROLLED for (Tasks tasks(job); tasks.advance(task);) {
    step.template run<Format>(Team(job, task), task.iteration);
  }
}

template <class Clearing>
JF_KERNEL margins_kernel(Faults faults, const __grid_constant__ SmallSettlement settlement,
                         const __grid_constant__ Clearing clearing) {
  if (faults.earlier()) return settlement.run(faults);
  clearing.run();
}

// Takes the place of the second launch in a call that has no phases.
template <class Clearing>
void clear(Device& device, const Clearing& clearing) {
  if constexpr (!std::is_same_v<Clearing, NoClearing>) {
    if (clearing.margins.bytes == 0) return;
    device.launch_settling(margins_kernel<Clearing>, clearing.margins.blocks(device), clearing);
  }
}

// Runs the first format that suits. A thread may have kRegisters.
template <int kRegisters, class Format, class... Others, class Step, class Clearing = NoClearing>
void launch(Device& device, const Step& step, Work work, Fit fit, const Clearing& clearing = {}) {
  if constexpr (sizeof...(Others) > 0) {
    if (!Format::suits(fit)) {
      return launch<kRegisters, Others...>(device, step, work, fit, clearing);
    }
  }
  work.cuts = Step::kCuts;
  auto [job, blocks, blocks_of_phases] =
      plan(device, work, fit, Format::kSize, sizeof(typename Format::Real), kResident<kRegisters>);
  const Grid grid{dim3(blocks), kBlock};
  if constexpr (Format::kVectors || !Step::kCuts) {
    device.launch(Checks::No, rows_kernel<Step, Format, kRegisters>, grid, step, job);
  } else {
    device.launch_settling(general_rows_kernel<Step, Format, kRegisters, Clearing>, grid, step, job,
                           clearing);
  }
  if constexpr (Step::kCuts) {
    if (job.capacity) {
      using General = std::conditional_t<Format::kVectors, Packed, Format>;
      job.in_phases = true;
      job.team_bits = kWarpBits;
      return device.launch_settling(general_rows_kernel<Step, General, kRegisters, Clearing>,
                                    Grid(dim3(blocks_of_phases), kBlock), step, job, clearing);
    }
  }
  teams::clear(device, clearing);
}

}  // namespace jf::teams
