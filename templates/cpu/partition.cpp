#include "cpu/partition.h"

#include <atomic>

#include "cpu/ragged.h"
#include "cpu/rows.h"

namespace jf {
namespace {

constexpr i64 kElementCost = 64;  // in bytes copied
// Between the counters of two tasks. With less than a page, the prefetchers of one core keep taking
// the lines that the other is writing.
constexpr i64 kGap = 512;
constexpr i64 kFill = 32;  // segment numbers that are written in one go
constexpr i64 kManyBuckets = 1024;  // whose next lines would no longer stay in the cache

void store_all(const Tensor& target, i64 first, const i64* values, i64 count) {
  if (target.dtype == DType::Int64)
    return void(memcpy(target.as<i64>() + first, values, count * 8));
  int32_t* const to = target.as<int32_t>() + first;
  with_isa([=](auto) {
    for (i64 k = 0; k < count; ++k) to[k] = int32_t(values[k]);
  });
}

// The entries that are compared next lie `count` further on.
bool has_all(const IndexArray& array, i64 first, const i64* values, i64 count) {
  return array.visit([=](const auto* entries) {
    return with_isa([=, own = entries + first](auto) {
      i64 difference = 0;
      for (i64 k = 0; k < count; ++k) difference |= own[k] ^ values[k];
      for (i64 k = 0; k < count; k += 8)
        __builtin_prefetch(own + min(count + k, array.extent - first), 0, 2);
      return difference == 0;
    });
  });
}

// Where a tile notes what `result` is to get: in it if that has the same type, or else in `spare`.
i64* noted_in(const Tensor& result, i64 first, i64* spare) {
  return result.present && result.dtype == DType::Int64 ? result.as<i64>() + first : spare;
}

class Partitioner {
 public:
  Partitioner(Device& device, const TilePasses& passes, const Partition& partition,
              std::initializer_list<Move> moves, const Tensor& expected)
      : device_(device),
        passes_(passes),
        p_(partition),
        moves_(moves),
        expected_(expected),
        one_segment_{0, p_.elements},
        starts_(p_.element_starts.present ? p_.element_starts.as<i64>() : one_segment_),
        groups_{p_.first_segments(), p_.first_elements()},
        segment_cost_(16 + (p_.counts.present ? p_.buckets * 8 : 0)),
        cost_(saturating_add(p_.elements * kElementCost, p_.segments * segment_cost_)),
        // Every task has cursors for all buckets: these must not outweigh the work.
        tasks_(min(device.tasks_for(cost_), max<i64>(cost_ / 32 / max<i64>(p_.buckets, 1), 1))),
        // Counts go through a small table: written in place, the buckets' rows would often lie a
        // multiple of 4 KiB apart and evict each other.
        block_(min(p_.segments, max<i64>(min(max<i64>(2048 / max<i64>(p_.buckets, 1), 64),
                                             (1 << 16) / max<i64>(p_.buckets, 1)),
                                         1))),
        // The counts of a lone segment are known from the first pass, so its table is a dummy.
        counts_late_(p_.counts.present && (p_.segments > 1 || p_.buckets < kManyBuckets)),
        stride_(p_.counts.present && !counts_late_ ? 0 : block_ + 8 * (block_ >= 64)),
        padded_(saturating_add(p_.buckets, 7) / 8 * 8 + (tasks_ > 1 ? kGap : 0)),
        table_size_(max<i64>(saturating_mul(p_.buckets, stride_), 1) + (tasks_ > 1 ? kGap : 0)) {}

  // False if a count is not the expected one.
  bool run() {
    Call& call = device_.call;
    cursors_ = call.host_array<i64>(saturating_mul(tasks_, padded_));
    device_.run(tasks_, [&](const Task& task) { count(task); });
    i64 next = 0;
    for (i64 bucket = 0; bucket < p_.buckets; ++bucket) {
      const i64 start = next;
      for (i64 task = 0; task < tasks_; ++task) {
        i64& cursor = cursors_[task * padded_ + bucket];
        next += cursor;
        cursor = next - cursor;
      }
      if (stride_ == 0) IndexArray(p_.counts).store(bucket, next - start);
    }
    tables_ = call.host_array<i64>(saturating_mul(tasks_, table_size_));
    device_.run(tasks_, [&](const Task& task) { place(task); });
    if (counts_late_) add_shared_counts();
    for (i64 task = 0; expected_.present && task < tasks_; ++task) {
      for (i64 at = cut(task).segment; at < p_.buckets * p_.segments; at += p_.segments) {
        if (IndexArray(p_.counts)[at] != expected_[at]) return false;
      }
    }
    return !differs_;
  }

 private:
  Cut cut(i64 index) const {
    return RaggedWork{{starts_, p_.segments, p_.elements}, kElementCost, segment_cost_}.cut(index,
                                                                                            tasks_);
  }

  // Calls `use` on tiles that cover elements [first, last), which lie in the tile's block.
  template <class Use>
  bool for_tiles(Tile& tile, i64 first, i64 last, bool find_segments, Use use) const {
    uint16_t segments[Tile::kSize + kFill];
    tile.segments = segments;
    for (i64 segment = 0; first < last; first += tile.size) {
      if (groups_[tile.group + 1] <= first) {
        tile.group = groups_[tile.group + 2] > first
                         ? tile.group + 1
                         : last_at_most(groups_, tile.group, p_.groups - 1, first);
      }
      tile.first = first;
      tile.size = min(Tile::kSize, min(last, groups_[tile.group + 1]) - first);
      if (find_segments) segment = number_elements(tile, segment, segments);
      if (!use()) return false;
    }
    return true;
  }

  // Each segment writes kFill numbers at a time and overruns; the next one overwrites the excess.
  // Returns the last segment that the tile reaches.
  static i64 number_elements(const Tile& tile, i64 segment, uint16_t* numbers) {
    return with_isa([=, starts = tile.starts, first = tile.first, size = tile.size](auto) mutable {
      for (i64 at = 0;; ++segment) {
        const i64 end = min(starts[segment + 1] - first, size);
        do {
          for (i64 k = 0; k < kFill; ++k) numbers[at + k] = uint16_t(segment);
        } while ((at += kFill) < end);
        if (end == size) return segment;
        at = end;
      }
    });
  }

  // Calls `use(first segment, segments, first element, last element)` for the task's blocks. The
  // last block may be the start of a segment that the next task owns; it has 0 segments.
  template <class Use>
  bool for_blocks(i64 task, Use use) const {
    const Cut begin = cut(task), end = cut(task + 1);
    i64 element = begin.element;
    for (i64 segment = begin.segment; segment < end.segment; segment += block_) {
      const i64 size = min(block_, end.segment - segment);
      if (!use(segment, size, element, starts_[segment + size])) return false;
      element = starts_[segment + size];
    }
    return use(end.segment, 0, element, end.element);
  }

  void count(const Task& task) const {
    i64 buckets[Tile::kSize];
    Tile tile{};
    tile.cursors = cursors_ + task.index * padded_;
    tile.buckets = p_.buckets;
    tile.needs_buckets = p_.chosen.present;
    memset(tile.cursors, 0, p_.buckets * sizeof(i64));
    const auto count_block = [&](i64 segment, i64, i64 first, i64 last) {
      tile.first_segment = segment;
      tile.starts = starts_ + segment;
      return for_tiles(tile, first, last, passes_.count_needs_segments, [&] {
        tile.found = noted_in(p_.chosen, tile.first, buckets);
        if (!passes_.count(passes_.step, tile, task.failure)) return false;
        if (p_.chosen.present && tile.found == buckets) store_all(p_.chosen, tile.first, buckets, tile.size);
        return true;
      });
    };
    if (passes_.count_needs_segments) {
      for_blocks(task.index, count_block);
    } else {
      count_block(0, 0, cut(task.index).element, cut(task.index + 1).element);
    }
  }

  void place(const Task& task) const {
    i64 destinations[Tile::kSize];
    Tile tile{};
    tile.cursors = cursors_ + task.index * padded_;
    tile.counts = tables_ + task.index * table_size_;
    tile.counts_stride = stride_;
    const i64 first_segment = cut(task.index).segment;
    tile.ahead = p_.buckets < kManyBuckets ? 128 : 0;
    for_blocks(task.index, [&](i64 segment, i64 segments, i64 first, i64 last) {
      tile.first_segment = segment;
      tile.starts = starts_ + segment;
      if (segments || task.index + 1 < tasks_)
        memset(tile.counts, 0, max<i64>(p_.buckets * stride_, 1) * sizeof(i64));
      const bool passed = for_tiles(tile, first, last, true, [&] {
        tile.found = noted_in(p_.destinations, tile.first, destinations);
        if (!passes_.place(passes_.step, tile, task.failure)) return false;
        if (p_.destinations.present && tile.found == destinations)
          store_all(p_.destinations, tile.first, destinations, tile.size);
        for (const Move& move : moves_) {
          if (!move.target.present) continue;
          scatter_rows(Rows(move.target), Rows(move.source, tile.first), tile.found, tile.size,
                       move.source.row_bytes());
        }
        return true;
      });
      // Earlier tasks may have counted some of the first segment, so run() compares that one.
      const i64 stored = expected_.present ? segment == first_segment : segments;
      for (i64 bucket = 0; counts_late_ && segments && bucket < p_.buckets; ++bucket) {
        const i64 at = bucket * p_.segments + segment;
        const i64* const counts = tile.counts + bucket * stride_;
        if (stored) store_all(p_.counts, at, counts, stored);
        if (stored < segments &&
            !has_all(expected_, at + stored, counts + stored, segments - stored))
          differs_ = true;
      }
      return passed;
    });
  }

  // Each task's table still holds what it counted of the segment that a later task owns.
  void add_shared_counts() const {
    const IndexArray counts = p_.counts;
    for (i64 task = 0; task + 1 < tasks_; ++task) {
      const i64 segment = cut(task + 1).segment;
      for (i64 bucket = 0; bucket < p_.buckets; ++bucket) {
        const i64 at = bucket * p_.segments + segment;
        counts.store(at, counts[at] + tables_[task * table_size_ + bucket * stride_]);
      }
    }
  }

  Device& device_;
  const TilePasses& passes_;
  const Partition& p_;
  const std::initializer_list<Move> moves_;
  const IndexArray expected_;
  const i64 one_segment_[2];
  const i64* const starts_;
  const GroupStarts groups_;
  const i64 segment_cost_, cost_, tasks_, block_;
  const bool counts_late_;
  const i64 stride_;
  const i64 padded_, table_size_;  // of each task's cursors and table
  i64* cursors_ = nullptr;
  i64* tables_ = nullptr;
  mutable std::atomic<bool> differs_{false};
};

}  // namespace

bool run_partition(Device& device, const TilePasses& passes, const Partition& partition,
                   std::initializer_list<Move> moves, const Tensor& expected) {
  if (partition.segments == 0) return false;
  const bool compares = expected.present && expected.numel() >= partition.counts.numel();
  if (compares && Partitioner(device, passes, partition, moves, expected).run()) return true;
  Partitioner(device, passes, partition, moves, Tensor{}).run();
  return false;
}

}  // namespace jf
