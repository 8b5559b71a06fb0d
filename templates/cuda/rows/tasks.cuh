// Hands a launch's work to its teams. plan.cuh has the terms.
#pragma once

#include "cuda/rows/plan.cuh"

namespace jf::teams {

JF_DEVICE i64 thread_in_grid() { return i64(blockIdx.x) * kBlock + threadIdx.x; }
JF_DEVICE i64 threads_in_grid() { return i64(gridDim.x) * kBlock; }

// A whole iteration, or one phase of one of its pieces.
struct Task {
  static constexpr int kUncut = -1;

  i64 iteration;
  int phase = kUncut;
  int piece = 0, first = 0, pieces = 1;  // `first` is where the iteration's pieces are listed
  bool gathers = false;                  // it only combines the phase's partial results
};

// A team's tasks, in a launch of either kind.
//
// A phase of an iteration needs all pieces of the one before. As in relay.cuh, tasks are numbered
// in the order in which warps take them, so a warp waits only for ones that are running or done.
// The last to finish a phase gathers its partial results, in the order of the pieces.
class Tasks {
 public:
  JF_DEVICE explicit Tasks(const Job& job)
      : job_(job), unit_(thread_in_grid() >> job.team_bits), units_(job.iterations) {
    if (!job.in_phases) return;
    // With no room for the pieces, long ranges overlap, and whole iterations are work for all.
    const Atomic listed = *job.listed + 1;
    if (listed > Atomic(job.capacity)) return;
    listed_ = int(listed);
    units_ = listed_ * (job.last_phase + 1);
  }

  // Replaces a task that has been run, or a fresh one, by the next. False if there is none.
  JF_DEVICE bool advance(Task& task) {
    if (task.phase != Task::kUncut && task.phase < job_.last_phase && ends_phase(task)) {
      return task.gathers = true;
    }
    while (unit_ < units_) {
      task = listed_ ? take() : Task{unit_};
      unit_ += threads_in_grid() >> job_.team_bits;
      if (task.piece && task.phase == job_.last_phase && !job_.inner_stores) continue;
      if (task.phase > 0) wait_for(task);
      return true;
    }
    return false;
  }

 private:
  // For a whole warp. Returns the count before.
  JF_DEVICE static Atomic count_one(Atomic* counter) {
    return __shfl_sync(kAllLanes, lane_index() ? 0 : atomicAdd(counter, Atomic{1}), 0);
  }

  // An iteration's tasks in the phases before this one, with the gathering of each.
  JF_DEVICE static int before(const Task& task) { return task.phase * (task.pieces + 1); }

  JF_DEVICE Task take() const {
    const unsigned number = unsigned(count_one(job_.taken) + 1), at = number % listed_;
    const Piece piece = job_.pieces[at];
    return {piece.iteration, int(number / listed_), int(at) - piece.first, piece.first,
            piece.count};
  }

  JF_DEVICE void wait_for(const Task& task) const {
    if (lane_index() == 0) {
      while (int(platform::load_relaxed(job_.finished + task.first)) < before(task))
        platform::pause();
      __threadfence();
    }
    __syncwarp();
  }

  // Counts the task as finished. True if it was the last piece of its phase.
  JF_DEVICE bool ends_phase(const Task& task) const {
    __threadfence();
    __syncwarp();
    const int finished = int(count_one(job_.finished + task.first)) + 1;
    __threadfence();
    __syncwarp();
    return finished == before(task) + task.pieces;
  }

  const Job& job_;
  i64 unit_, units_;
  int listed_ = 0;
};

}  // namespace jf::teams
