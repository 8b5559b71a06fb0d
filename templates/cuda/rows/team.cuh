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

// A group's place in a loop that its team has dealt out.
struct Cursor {
  i64 start, length, position;
  int stride;
  unsigned done;  // the group's iterations so far

  JF_DEVICE bool remains() const { return position < length; }
  JF_DEVICE i64 index() const { return start + position; }

  // The count stops before it can wrap round: a Memo has long been full by then.
  JF_DEVICE void advance() { position += stride, done = min(done + 1, 1u << 30); }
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

  // Gives each lane the result of a reduction along a row, from its own part of that.
  template <class Reducer, class T>
  JF_DEVICE void merge_lanes(T& own) const {
    own = across<Reducer>(own, 0, job_.lane_bits);
  }

  // A stage is the number of a reduction that is shared out; the stores come after them all.
  JF_DEVICE bool reaches(int stage) const { return phase_ == Job::kUncut || stage <= phase_; }
  JF_DEVICE bool ends_with(int stage) const { return stage == phase_; }

  // Whether the loop is so long that the iteration has now been left to the phases.
  JF_DEVICE bool cuts(i64 iteration, i64 start, i64 stop) const {
    const i64 length = teams::length(start, stop);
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

  // This group's iterations of a loop. A stage that an earlier phase has run has none.
  JF_DEVICE Cursor deal(int stage, i64 start, i64 stop) const {
    const i64 first = stage < phase_ ? INT64_MAX : piece_ * groups() + group();
    return {start, length(start, stop), first, pieces_ * groups(), 0};
  }

  // Gives each group the result of a reduction, from its own part of that. In the stage's own
  // phase, it is only the piece's result.
  template <class Reducer, class T>
  JF_DEVICE void merge(T& own, int stage, int chunk = 0) const {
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

// Keeps a function's results for a group's first iterations of a loop, for later loops over the
// same range. A cell is only ever touched by one thread.
template <class T>
class Memo {
 public:
  static constexpr int kSlots = 32 / sizeof(T);

  struct Cells {
    T at[kSlots][kThreads];
  };

  JF_DEVICE explicit Memo(Cells& cells) : cells_(cells) {}

  template <class Function>
  JF_DEVICE T compute(const Team& team, const Cursor& cursor, const Function& function) {
    const T value = function(cursor.index());
    const int bits = team.job().lane_bits, slot = cursor.done >> bits;
    if (slot < kSlots && int(cursor.done) == (slot << bits) + team.lane()) {
      cells_.at[slot][threadIdx.x] = value;
      kept_ |= 1u << slot;
    }
    return value;
  }

  // NaN stands for what is not kept, which saves a second shuffle. A true NaN is computed again.
  template <class Function>
  JF_DEVICE T recall(const Team& team, const Cursor& cursor, const Function& function) {
    const int bits = team.job().lane_bits, slot = cursor.done >> bits;
    const T own = slot < kSlots && (kept_ >> slot & 1) ? cells_.at[slot][threadIdx.x] : T(NAN);
    const int keeper = lane_index() - team.lane() + cursor.done - (slot << bits);
    const T kept = __shfl_sync(mask_of_run(bits), own, keeper);
    return kept == kept ? kept : compute(team, cursor, function);
  }

 private:
  Cells& cells_;
  unsigned kept_ = 0;
};

#define JF_MEMO(name, T)                                      \
  JF_SHARED(name##cells, typename jf::teams::Memo<T>::Cells); \
  jf::teams::Memo<T> name(name##cells)

}  // namespace jf::teams
