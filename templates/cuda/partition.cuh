// partition: a stable sort into buckets, in two passes.
//
// Each warp owns a run of elements, whatever segments they lie in. It counts them by bucket; a scan
// turns all warps' counts into cursors; and it then places them, 32 at a time. Lanes with the same
// bucket take consecutive places in the order of the lanes, which keeps the sort stable.
//
// With very many buckets, those cursors would outweigh the elements. The first pass then only notes
// each element's bucket, and a radix sort finds the places.
#pragma once

#include "cuda/sort.cuh"
#include "cuda/window.cuh"
#include "include/partition.h"

namespace jf {

struct PartitionJob {
  // With more buckets than this, a warp keeps its cursors in `table` itself.
  static constexpr int kSharedBuckets = 256;

  struct Copy {
    char* target;
    const char* source;
    Divider words_per_row;
    int word_bytes;
  };

  i64 groups, segments, buckets, warps, count_cells;
  Spread spread;
  GroupStarts group_starts;
  IndexArray counts, destinations, chosen;
  i64* table;  // [bucket * warps + warp]: counts in the first pass, cursors in the second
  u64* noted;  // in place of `table`: each element's bucket, and in the second pass its place
  int copy_count;
  Copy copies[kMaxMoves];
};

PartitionJob plan_partition(Device& device, const Partition& partition,
                            std::initializer_list<Move> moves);
void prepare_places(Device& device, PartitionJob& job);

// A warp's column of the table, or its copy in shared memory.
class Cursors {
 public:
  JF_DEVICE explicit Cursors(const PartitionJob& job)
      : job_(job), column_(job.noted ? nullptr : job.table + warp_index()) {
    struct Copies {
      i64 by_warp[kWarps][PartitionJob::kSharedBuckets];
    };
    JF_SHARED(copies, Copies);
    const bool shared = job.buckets <= PartitionJob::kSharedBuckets;
    data_ = shared ? copies.by_warp[warp_in_block()] : column_;
    stride_ = shared ? 1 : job.warps;
  }

  JF_DEVICE void clear() {
    for (i64 b = lane_index(); b < job_.buckets; b += kWarp) data_[b * stride_] = 0;
    __syncwarp();
  }

  JF_DEVICE void load() {
    if (data_ == column_) return;
    for (i64 b = lane_index(); b < job_.buckets; b += kWarp) data_[b] = column_[b * job_.warps];
    __syncwarp();
  }

  JF_DEVICE void save() {
    if (data_ == column_) return;
    for (i64 b = lane_index(); b < job_.buckets; b += kWarp) column_[b * job_.warps] = data_[b];
  }

  // Takes a place for each lane. `peers` are the lanes with the same bucket; -1 takes none.
  JF_DEVICE i64 take(i64 bucket, unsigned peers) {
    const int leader = __ffs(peers) - 1;
    i64 first = 0;
    if (lane_index() == leader && bucket >= 0) {
      first = data_[bucket * stride_];
      data_[bucket * stride_] = first + __popc(peers);
    }
    __syncwarp();  // another lane may lead this bucket in the next round
    return __shfl_sync(kAllLanes, first, leader) + lanes_before(peers);
  }

 private:
  const PartitionJob& job_;
  i64 *column_, *data_, stride_;
};

// Takes a warp through its elements, 32 at a time, and tells each lane where its own lies.
template <class Hoisted, bool kFindsSegments>
class Walk {
 public:
  JF_DEVICE Walk(const PartitionJob& job, const Hoisted* hoisted)
      : last_(job.spread.last()),
        all_hoisted_(hoisted),
        groups_(job.group_starts, job.groups, job.spread.first()),
        window_(job.group_starts.first_elements, job.segments, last_) {}

  // All lanes call it. False for those that have no element.
  JF_DEVICE bool enter(i64 round) {
    element = round + lane_index();
    const i64 own = min(element, last_ - 1);
    group = groups_.find(own);
    if constexpr (!std::is_empty_v<Hoisted>) find_hoisted();
    if constexpr (kFindsSegments) {
      if (min(round + kWarp, last_) > staged_end_) {
        staged_end_ = window_.stage(round, [](i64, i64 start) { return start; });
      }
      const int slot = window_.slot_of(own);
      segment = window_.segment(slot);
      position = own - window_.note(slot);
    }
    return element < last_;
  }

  JF_DEVICE const Hoisted& hoisted() const { return *hoisted_; }

  i64 element, group, segment = 0, position = 0;

 private:
  // They are too many for registers, so those of the first lane's group are in shared memory.
  JF_DEVICE void find_hoisted() {
    hoisted_ = all_hoisted_ + group;
    if constexpr (sizeof(Hoisted) <= 1024) {
      struct Copies {
        Hoisted by_warp[kWarps];
      };
      JF_SHARED(copies, Copies);
      Hoisted& copy = copies.by_warp[warp_in_block()];
      if (const i64 leading = __shfl_sync(kAllLanes, group, 0); leading != copied_group_) {
        __syncwarp();
        if (lane_index() == 0) copy = *hoisted_;
        __syncwarp();
        copied_group_ = leading;
      }
      if (group == copied_group_) hoisted_ = &copy;
    }
  }

  const i64 last_;
  const Hoisted *const all_hoisted_, *hoisted_ = all_hoisted_;
  Follower<GroupStarts> groups_;
  Window<Starts, i64, 2 * kWarp> window_;
  i64 staged_end_ = 0, copied_group_ = -1;
};

// Moves the rows of 32 consecutive elements. Consecutive lanes read consecutive words.
JF_DEVICE void copy_rows(const PartitionJob::Copy& copy, i64 first, i64 destination) {
  const i64 words = copy.words_per_row.divisor;
  with_word(copy.word_bytes, [&](auto word) {
    auto* const target = reinterpret_cast<decltype(word)*>(copy.target);
    const auto* const source = reinterpret_cast<const decltype(word)*>(copy.source) + first * words;
    for (i64 at = lane_index(); at < words * kWarp; at += kWarp) {
      const i64 lane = copy.words_per_row.div(at);
      const i64 row = __shfl_sync(kAllLanes, destination, int(lane));
      if (row >= 0) target[(row - lane) * words + at] = source[at];
    }
  });
}

JF_DEVICE void add_count(const IndexArray& counts, i64 index, int count) {
  if (counts.dtype == DType::Int32) {
    atomicAdd(reinterpret_cast<int*>(counts.data) + index, count);
  } else {
    atomicAdd(reinterpret_cast<Atomic*>(counts.data) + index, Atomic(count));
  }
}

template <class Step>
JF_KERNEL hoist_groups_kernel(Faults faults, const __grid_constant__ Step step,
                              typename Step::Hoisted* hoisted, i64 groups) {
  if (faults.earlier()) return;
  for (i64 g = thread_index(); g < groups; g += grid_threads()) hoisted[g] = step.hoist(g);
}

template <class Step>
JF_KERNEL count_buckets_kernel(Faults faults, const __grid_constant__ Step step,
                               const typename Step::Hoisted* hoisted,
                               const __grid_constant__ PartitionJob job) {
  if (faults.earlier()) return;
  for (i64 at = thread_index(); at < job.count_cells; at += grid_threads()) job.counts.store(at, 0);
  const i64 first = job.spread.first(), last = job.spread.last();
  if (first == last) return;
  Walk<typename Step::Hoisted, Step::classify_needs_segment> at(job, hoisted);
  Cursors cursors(job);
  if (!job.noted) cursors.clear();
  for (i64 round = first; round < last; round += kWarp) {
    const bool has_element = at.enter(round);
    i64 bucket = -1;
    if (has_element) {
      Context context;
      typename Step::Values values;
      if (step.classify(context, at.hoisted(), at.group, at.segment, at.element, at.position,
                        values)) {
        bucket = values.bucket;
        if (job.chosen.present) job.chosen.store(at.element, bucket);
      } else {
        faults.report(at.element, context.failure);
      }
    }
    if (!job.noted) {
      cursors.take(bucket, __match_any_sync(kAllLanes, bucket));
    } else if (has_element) {
      job.noted[at.element] = bucket;
    }
  }
  cursors.save();
}

template <class Step>
JF_KERNEL place_elements_kernel(Faults faults, const __grid_constant__ Step step,
                                const typename Step::Hoisted* hoisted,
                                const __grid_constant__ PartitionJob job) {
  const i64 first = job.spread.first(), last = job.spread.last();
  if (first == last || faults.earlier()) return;
  Walk<typename Step::Hoisted, true> at(job, hoisted);
  Cursors cursors(job);
  cursors.load();
  for (i64 round = first; round < last; round += kWarp) {
    const bool has_element = at.enter(round);
    const i64 element = at.element, segment = at.segment;
    typename Step::Values values;
    const bool passed = has_element && computed(faults, element, step, at.hoisted(), values,
                                                at.group, segment, element, at.position);
    const i64 bucket = passed ? values.bucket : -1;
    const unsigned peers = __match_any_sync(kAllLanes, bucket);
    const unsigned cell = peers & __match_any_sync(kAllLanes, segment);
    const i64 destination = !job.noted    ? cursors.take(bucket, peers)
                            : bucket >= 0 ? i64(job.noted[element])
                                          : 0;
    if (bucket >= 0) {
      step.store(destination, values);
      if (job.destinations.present) job.destinations.store(element, destination);
      if (job.counts.present && lane_index() == __ffs(cell) - 1) {
        add_count(job.counts, bucket * job.segments + segment, __popc(cell));
      }
    }
    for (int k = 0; k < job.copy_count; ++k) {
      copy_rows(job.copies[k], round, bucket >= 0 ? destination : -1);
    }
  }
}

template <class Step>
void partition(Device& device, const Step& step, const Partition& operands,
               std::initializer_list<Move> moves) {
  const Tensor& counts = operands.counts;
  // With elements but no groups or segments to hold them, an earlier launch has failed.
  if (operands.elements == 0 || operands.segments == 0 || operands.groups == 0) {
    return device.fill(counts.data, 0, counts.numel() * bytes_of(counts.dtype));
  }
  PartitionJob job = plan_partition(device, operands, moves);
  auto* const hoisted = device.scratch<typename Step::Hoisted>(job.groups);
  if constexpr (!std::is_empty_v<typename Step::Hoisted>) {
    device.launch(Checks::No, hoist_groups_kernel<Step>, device.blocks_for(job.groups), step,
                  hoisted, job.groups);
  }
  const int blocks = max(job.spread.blocks(), device.blocks_for(job.count_cells / 8));
  device.launch(Checks::Yes, count_buckets_kernel<Step>, blocks, step, hoisted, job);
  prepare_places(device, job);
  device.launch(Checks::Yes, place_elements_kernel<Step>, job.spread.blocks(), step, hoisted, job);
}

// Here the counts are always written, and left to the next step.
template <class Step>
bool partition_and_compare(Device& device, const Step& step, const Partition& operands,
                           std::initializer_list<Move> moves, const Tensor&) {
  partition(device, step, operands, moves);
  return false;
}

}  // namespace jf
