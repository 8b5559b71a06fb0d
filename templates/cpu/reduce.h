// What both reducing patterns share. A segment is reduced in chunks of a fixed size, which are then
// merged in order, so the result has the same bits for any number of threads.
//
// A Reducer has a type Sums with merge(), a flag kVectorizes, and
//   bool add(Failure&, Sums&, segment, column, first position, last position)
//   bool finish(Failure&, const Sums&, segment, column)
#pragma once

#include "cpu/ragged.h"

namespace jf {

template <class Reducer>
class Reduction {
  using Sums = typename Reducer::Sums;
  static constexpr i64 kChunk = 4096;

 public:
  Reduction(Device& device, const Reducer& reducer, const RaggedWork& work, i64 columns)
      : device_(device),
        reducer_(reducer),
        work_(work),
        starts_(work.ragged.starts),
        columns_(columns) {}

  // A split segment is finished out of turn, so after a failure one task finds the first.
  void run() {
    if (work_.ragged.segments == 0 || columns_ == 0) return;
    const i64 tasks = device_.tasks_for(work_.cost());
    if (tasks == 1 || attempt(tasks)) device_.raise_if(attempt(1));
  }

 private:
  // A cut at a chunk's start. If that is inside the segment, its chunks' sums go to `partials`.
  struct Point {
    i64 segment, chunk;
    Sums* partials;
  };

  i64 length(i64 segment) const { return starts_[segment + 1] - starts_[segment]; }
  i64 chunks(i64 segment) const { return ceil_div(length(segment), kChunk); }

  Failure attempt(i64 tasks) {
    Point* const points = device_.call.host_array<Point>(tasks + 1);
    for (i64 index = 0; index <= tasks; ++index) {
      const Cut cut = work_.cut(index, tasks);
      Point& point =
          points[index] = {cut.segment, (cut.element - starts_[cut.segment]) / kChunk, nullptr};
      if (point.chunk == 0) continue;
      const Point& before = points[index - 1];
      point.partials = before.chunk && before.segment == point.segment
                           ? before.partials
                           : device_.call.host_array<Sums>(chunks(point.segment) * columns_);
    }
    Failure failure = device_.attempt(tasks, [&](const Task& task) {
      const auto reduce = [&](auto) {
        reduce_between(task.failure, points[task.index], points[task.index + 1]);
      };
      if constexpr (Reducer::kVectorizes) return with_isa(reduce);
      reduce(Portable{});
    });
    for (i64 index = 1; index < tasks && !failure; ++index) {
      const Point& point = points[index];
      if (!point.partials || point.partials == points[index - 1].partials) continue;
      for (i64 column = 0; column < columns_ && !failure; ++column) {
        Sums total;
        for (i64 c = 0; c < chunks(point.segment); ++c)
          total.merge(point.partials[c * columns_ + column]);
        reducer_.finish(failure, total, point.segment, column);
      }
    }
    return failure;
  }

  bool reduce_part(Failure& failure, const Point& split, i64 first, i64 last) const {
    for (i64 chunk = first; chunk < last; ++chunk) {
      const i64 end = min((chunk + 1) * kChunk, length(split.segment));
      for (i64 column = 0; column < columns_; ++column) {
        Sums& sums = split.partials[chunk * columns_ + column] = {};
        if (!reducer_.add(failure, sums, split.segment, column, chunk * kChunk, end)) return false;
      }
    }
    return true;
  }

  void reduce_between(Failure& failure, const Point& begin, const Point& end) const {
    if (begin.chunk) {
      const bool inside = begin.segment == end.segment;
      if (!reduce_part(failure, begin, begin.chunk, inside ? end.chunk : chunks(begin.segment)) ||
          inside)
        return;
    }
    if (reduce_whole(failure, begin.segment + (begin.chunk > 0), end.segment))
      reduce_part(failure, end, 0, end.chunk);
  }

  bool reduce_whole(Failure& failure, i64 first, i64 last) const {
    const Reducer reducer = reducer_;  // a local copy, which no store can alias
    const i64 columns = columns_;
    for (i64 segment = first; segment < last; ++segment) {
      const i64 size = length(segment);
      for (i64 column = 0; column < columns; ++column) {
        Sums total;
        for (i64 at = 0; at < size; at += kChunk) {
          Sums sums;
          if (!reducer.add(failure, sums, segment, column, at, min(at + kChunk, size)))
            return false;
          total.merge(sums);
        }
        if (!reducer.finish(failure, total, segment, column)) return false;
      }
    }
    return true;
  }

  Device& device_;
  const Reducer& reducer_;
  const RaggedWork work_;
  const i64* const starts_;
  const i64 columns_;
};

}  // namespace jf
