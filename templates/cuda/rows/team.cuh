// What a generated kernel asks of the threads that run one iteration. plan.cuh has the terms.
//
// The lanes of a group agree on every number, and so on every branch. Outside the loops that they
// share out, so do the groups of a team.
#pragma once

#include "cuda/rows/reducers.cuh"
#include "cuda/rows/tasks.cuh"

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

// kTurns of a group's iterations, which it runs side by side so that their loads are in flight
// together. All groups of a team have equally many rounds, but may lack the last turns.
template <int kTurns>
struct Round {
  u64 first;  // the index of turn 0
  i64 left;   // the iterations from that of the team's first group on
  int group, stride;
  unsigned done;  // as in a Cursor

  JF_DEVICE bool remains() const { return left > 0; }
  JF_DEVICE i64 index(int turn) const { return i64(first + turn * stride); }

  JF_DEVICE Row<bool, kTurns> taken() const {
    Row<bool, kTurns> turns;
    const int near = int(min<i64>(left, INT32_MAX));
    JF_EACH(u, kTurns) turns[u] = group + u * stride < near;
    return turns;
  }

  JF_DEVICE void advance() {
    first += kTurns * stride, left -= kTurns * stride, done = min(done + kTurns, 1u << 30);
  }
};

// For a loop that one group runs by itself.
template <int kTurns>
JF_DEVICE Round<kTurns> rounds(i64 start, i64 stop) {
  return {u64(start), length(start, stop), 0, 1, 0};
}

// Those of a round's turns for which a function is called.
template <int kTurns>
struct SomeTurns {
  static constexpr int kSize = kTurns;

  Round<kTurns> round;
  Row<bool, kTurns> wanted;

  JF_DEVICE i64 index(int turn) const { return round.index(turn); }
  JF_DEVICE Row<bool, kTurns> taken() const { return wanted; }
};

#define JF_TURNS_OF(some) constexpr int turns = std::decay_t<decltype(some)>::kSize

template <int kTurns>
JF_DEVICE bool any(const Row<bool, kTurns>& turns) {
  bool found = false;
  JF_EACH(u, kTurns) found |= turns[u];
  return found;
}

class Team {
 public:
  JF_DEVICE Team(const Job& job, const Task& task) : job_(job), task_(task) {}

  // A warp call needs several more instructions if its mask is not a constant. So what a round does
  // has a way of its own for a team that is a whole warp, as it is unless the loops are short.
  JF_DEVICE bool is_warp() const { return job_.team_bits == kWarpBits; }
  JF_DEVICE unsigned mask() const { return mask_of_run(job_.team_bits); }

  JF_DEVICE int lane() const { return threadIdx.x & ((1 << job_.lane_bits) - 1); }

  // Whether this group stores what belongs to the iteration as a whole.
  JF_DEVICE bool leads() const { return group() == 0 && task_.piece == 0; }

  template <class Format>
  JF_DEVICE typename Format::Columns columns(i64 width) const {
    return Format::columns(int(width), lane(), 1 << job_.lane_bits, job_.fit);
  }

  // Gives each lane the result of a reduction along a row, from its own part of that.
  template <class Reducer, class T>
  JF_DEVICE void merge_lanes(T& own) const {
    own = across<Reducer>(mask_of_run(job_.lane_bits), own, 0, job_.lane_bits);
  }

  // The same for each turn of a round. This and the next are for the whole team.
  template <class Reducer, class T, int kTurns>
  JF_DEVICE void merge_lanes(Row<T, kTurns>& own) const {
    own = is_warp() ? across<Reducer>(kAllLanes, own, 0, job_.lane_bits)
                    : across<Reducer>(mask(), own, 0, job_.lane_bits);
  }

  template <int kTurns>
  JF_DEVICE bool has_any(const Row<bool, kTurns>& turns) const {
    return is_warp() ? __any_sync(kAllLanes, any(turns)) : __any_sync(mask(), any(turns));
  }

  // A stage is the number of a reduction that is shared out; the stores come after them all.
  JF_DEVICE bool reaches(int stage) const {
    return task_.phase == Task::kUncut || stage <= task_.phase;
  }
  JF_DEVICE bool ends_with(int stage) const { return stage == task_.phase; }

  // Whether the loop is so long that the iteration has now been left to the phases.
  JF_DEVICE bool cuts(i64 iteration, i64 start, i64 stop) const {
    const i64 length = teams::length(start, stop);
    if (job_.in_phases || !job_.capacity || length <= i64{2} << job_.piece_bits) return false;
    // One warp gathers the partial results of all pieces, which must not outweigh a piece's terms.
    const int bits = max(job_.piece_bits, job_.last_phase ? bit_width(length) / 2 : 0);
    const int count = int(min<i64>(((length - 1) >> bits) + 1, job_.capacity + 1));
    const int size = 1 << job_.team_bits, rank = threadIdx.x & (size - 1);
    Atomic first = rank ? 0 : atomicAdd(job_.listed, Atomic(count)) + 1;
    first = __shfl_sync(mask(), first, lane_index() - rank);
    if (first + count > Atomic(job_.capacity)) return true;
    if (rank == 0) job_.finished[first] = 0;
    JF_ROLLED for (int at = rank; at < count; at += size)
        job_.pieces[first + at] = {iteration, int(first), count};
    return true;
  }

  // This group's iterations of a loop. A stage that has already run has none.
  JF_DEVICE Cursor deal(int stage, i64 start, i64 stop) const {
    const i64 first = has_run(stage) ? INT64_MAX : task_.piece * groups() + group();
    return {start, length(start, stop), first, task_.pieces * groups(), 0};
  }

  // The same iterations, kTurns at a time.
  template <int kTurns>
  JF_DEVICE Round<kTurns> deal(int stage, i64 start, i64 stop) const {
    const int first = task_.piece * groups();
    const i64 left = has_run(stage) ? 0 : length(start, stop) - first;
    return {u64(start) + first + group(), left, group(), task_.pieces * groups(), 0};
  }

  // Gives each group the result of a reduction, from its own part of that. In the stage's own
  // phase, it is only the piece's result, until one task gathers those.
  template <class Reducer, class T>
  JF_DEVICE void merge(T& own, int stage, int chunk = 0) const {
    if (stage < task_.phase) {
      own = read<T>(partial(0, stage, chunk));
      return;
    }
    if (task_.gathers) {
      LongSum<Reducer, T> long_sum;
      JF_ROLLED for (int piece = group(); piece < task_.pieces; piece += groups()) {
        own = combined<Reducer>(own, read<T>(partial(piece, stage, chunk)));
        long_sum.note(own);
      }
      long_sum.finish(own);
    }
    own = across<Reducer>(mask(), own, job_.lane_bits, job_.team_bits);
    if (stage == task_.phase && group() == 0)
      write(partial(task_.gathers ? 0 : task_.piece, stage, chunk), own);
  }

  JF_DEVICE const Job& job() const { return job_; }

 private:
  JF_DEVICE int groups() const { return 1 << (job_.team_bits - job_.lane_bits); }
  JF_DEVICE int group() const { return threadIdx.x >> job_.lane_bits & (groups() - 1); }
  JF_DEVICE bool has_run(int stage) const { return stage < task_.phase + task_.gathers; }

  JF_DEVICE Atomic* partial(int piece, int stage, int chunk) const {
    const i64 row = (i64(stage) * job_.capacity + task_.first + piece) * job_.chunks + chunk;
    return reinterpret_cast<Atomic*>(job_.partials +
                                     ((row << job_.lane_bits) + lane()) * job_.cell_bytes);
  }

  // Partial results pass between the blocks of one launch. A cell has whole words.
  template <class T>
  using Words = Row<Atomic, (sizeof(T) + 7) / 8>;

  template <class T>
  JF_DEVICE static T read(const Atomic* cell) {
    Words<T> words;
    JF_EACH(k, int(sizeof(words) / 8)) words[k] = platform::load_relaxed(cell + k);
    return bit_cast<T>(words);
  }

  template <class T>
  JF_DEVICE static void write(Atomic* cell, const T& value) {
    Words<T> words{};
    memcpy(&words, &value, sizeof(T));
    JF_EACH(k, int(sizeof(words) / 8)) platform::store_relaxed(cell + k, words[k]);
  }

  const Job& job_;
  const Task task_;
};

// A thread's part of a row that it has computed: in registers, or in scratch if rows have several
// chunks. It is zeros until it is put.
template <class Part, int kNumber>
class Table {
 public:
  JF_DEVICE Part get(const Team& team, int chunk) {
    if (in_scratch_) part_ = cell(team.job(), chunk);
    return part_;
  }

  JF_DEVICE void put(const Team& team, int chunk, const Part& part) {
    part_ = part;
    in_scratch_ = team.job().chunks > 1;
    if (in_scratch_) cell(team.job(), chunk) = part;
  }

 private:
  JF_DEVICE static Part& cell(const Job& job, int chunk) {
    const i64 row = i64{kNumber} * job.chunks + chunk;
    return *reinterpret_cast<Part*>(job.tables +
                                    (row * threads_in_grid() + thread_in_grid()) * job.cell_bytes);
  }

  Part part_{};
  bool in_scratch_ = false;
};

}  // namespace jf::teams
