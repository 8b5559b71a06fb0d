// What a generated kernel asks of the threads that run one iteration. plan.cuh has the terms.
//
// The lanes of a group agree on every number, and so on every branch. Outside the loops that they
// share out, so do the groups of a team.
#pragma once

#include "cuda/rows/plan.cuh"
#include "cuda/rows/reducers.cuh"

namespace jf::teams {

JF_DEVICE i64 length(i64 start, i64 stop) {
  return stop > start ? i64(min<u64>(u64(stop) - u64(start), i64{1} << 62)) : 0;
}

// A group's way through a loop that is shared out.
struct Turn {
  i64 position;
  int stride;
  unsigned number;

  // The count stops before it can wrap round: a Memo has long been full by then.
  JF_DEVICE void advance() { position += stride, number = min(number + 1, 1u << 30); }
};

class Team {
 public:
  JF_DEVICE Team(const Job& job, int phase, int piece, int first_piece, int pieces)
      : job_(job), phase_(phase), piece_(piece), first_piece_(first_piece), pieces_(pieces) {}

  JF_DEVICE int lane() const { return threadIdx.x & ((1 << job_.lane_bits) - 1); }

  // Whether this group stores what belongs to the iteration as a whole.
  JF_DEVICE bool leads() const { return group() == 0 && piece_ == 0; }

  template <class Format>
  JF_DEVICE typename Format::Columns columns(i64 width) const {
    return {int(width), 0, lane(), 1 << job_.lane_bits};
  }

  template <class Reducer, class T>
  JF_DEVICE T along_row(T own) const {
    return across<Reducer>(own, 0, job_.lane_bits);
  }

  // A stage is the number of a reduction that is shared out; the stores come after them all.
  JF_DEVICE bool reaches(int stage) const { return phase_ == Job::kUncut || stage <= phase_; }
  JF_DEVICE bool ends_with(int stage) const { return stage == phase_; }

  // Whether the loop is so long that the iteration has now been left to the phases.
  JF_DEVICE bool cuts(i64 iteration, i64 length) const {
    if (job_.phase != Job::kUncut || !job_.capacity || length <= i64{2} << job_.piece_bits)
      return false;
    // Each piece reads the partial results of all, which must not outweigh its own terms.
    const int bits = max(job_.piece_bits, job_.last_phase ? bit_width(length) / 2 : 0);
    const int count = int(min<i64>(((length - 1) >> bits) + 1, job_.capacity + 1));
    const int size = 1 << job_.team_bits, rank = threadIdx.x & (size - 1);
    Atomic first = rank ? 0 : atomicAdd(job_.listed, Atomic(count));
    first = __shfl_sync(mask_of_run(job_.team_bits), first, lane_index() - rank);
    if (first + count > Atomic(job_.capacity)) return true;
#pragma unroll 1
    for (int at = rank; at < count; at += size)
      job_.pieces[first + at] = {iteration, int(first), count};
    return true;
  }

  // A stage that an earlier phase has run has no turns.
  JF_DEVICE Turn first_turn(int stage) const {
    return {stage < phase_ ? INT64_MAX : piece_ * groups() + group(), pieces_ * groups(), 0};
  }

  // The result of a reduction, from each group's. In the stage's own phase, it is only the piece's.
  template <class Reducer, class T>
  JF_DEVICE T merged(T own, int stage, int chunk = 0) const {
    if (stage < phase_) {
      LongSum<Reducer, T> long_sum;
#pragma unroll 1
      for (int piece = group(); piece < pieces_; piece += groups()) {
        own = combined<Reducer>(own, partial<T>(piece, stage, chunk));
        long_sum.note(own);
      }
      long_sum.finish(own);
    }
    own = across<Reducer>(own, job_.lane_bits, job_.team_bits);
    if (stage == phase_ && group() == 0) partial<T>(piece_, stage, chunk) = own;
    return own;
  }

  JF_DEVICE const Job& job() const { return job_; }

 private:
  JF_DEVICE int groups() const { return 1 << (job_.team_bits - job_.lane_bits); }
  JF_DEVICE int group() const { return threadIdx.x >> job_.lane_bits & (groups() - 1); }

  template <class T>
  JF_DEVICE T& partial(int piece, int stage, int chunk) const {
    const i64 row = (i64(stage) * job_.capacity + first_piece_ + piece) * job_.chunks + chunk;
    return *reinterpret_cast<T*>(job_.partials +
                                 ((row << job_.lane_bits) + lane()) * job_.cell_bytes);
  }

  const Job& job_;
  int phase_, piece_, first_piece_, pieces_;
};

// A thread's part of a row that it has computed: one chunk in registers, and others in scratch.
template <class Part, int kNumber>
struct Table {
  Part first{};

  JF_DEVICE Part get(const Team& team, int chunk) const {
    if (chunk == 0) return first;
    return cell(team.job(), chunk);
  }

  JF_DEVICE void put(const Team& team, int chunk, const Part& part) {
    if (chunk == 0) {
      first = part;
    } else {
      cell(team.job(), chunk) = part;
    }
  }

 private:
  JF_DEVICE static Part& cell(const Job& job, int chunk) {
    const i64 row = i64{kNumber} * (job.chunks - 1) + chunk - 1;
    return *reinterpret_cast<Part*>(job.tables +
                                    (row * grid_threads() + thread_index()) * job.cell_bytes);
  }
};

// Keeps a number for each of a group's first turns, for later loops over the same range. A cell is
// only ever touched by one thread. What is not there is recalled as NaN, and computed again.
template <class T>
class Memo {
 public:
  static constexpr int kSlots = 32 / sizeof(T);

  struct Cells {
    T at[kSlots][kThreads];
  };

  JF_DEVICE explicit Memo(Cells& cells) : cells_(cells) {}

  JF_DEVICE T recall(const Team& team, const Turn& turn) const {
    const int bits = team.job().lane_bits, slot = turn.number >> bits;
    const T own = slot < kSlots && (kept_ >> slot & 1) ? cells_.at[slot][threadIdx.x] : T(NAN);
    return __shfl_sync(mask_of_run(bits), own,
                       lane_index() - team.lane() + turn.number - (slot << bits));
  }

  JF_DEVICE void keep(const Team& team, const Turn& turn, T value) {
    const int bits = team.job().lane_bits, slot = turn.number >> bits;
    if (slot >= kSlots || int(turn.number) != (slot << bits) + team.lane()) return;
    cells_.at[slot][threadIdx.x] = value;
    kept_ |= 1u << slot;
  }

 private:
  Cells& cells_;
  unsigned kept_ = 0;
};

}  // namespace jf::teams
