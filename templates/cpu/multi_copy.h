// multi_copy: runs from several tensors, laid end to end in one tensor or in several.
#pragma once

#include "cpu/scan.h"
#include "cpu/write_run.h"
#include "include/multi_copy.h"

namespace jf {

inline Ints wait_for_totals(Device&, const Tensor& totals) {
  return {totals.as<i64>(), totals.rows, true};
}

// Rows of a packed tensor that follow its last run are zeros.
void pack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose);

// Its adjoint: each row of a loose tensor is the sum of the packed rows that stand for it.
void unpack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose);

// The runs of a step that says where each goes. A task has some values of the inner loop's `i`, and
// takes all of the outer loop's `o` for each, so a transposed source is read in its own order. What
// it writes for one `o` is a stream.
struct Streams {
  i64 outer, inner, tasks;
  i64* bounds;  // [o * tasks + task]: the byte at which each starts, and then the end

  // False if a check failed, or if the runs do not fill the task's streams exactly.
  template <int kBlock, class Step>
  JF_INLINE bool copy(const Step step, const Task& task, const Move move, i64* cursors) const {
    constexpr i64 kAhead = 256;  // bytes
    const auto hoisted = step.hoist(0);
    Context<> context{task.failure};
    const i64 row_bytes = move.source.row_bytes();
    const char* const source_end = move.source.data + move.source.rows * row_bytes;
    i64* const ends = cursors + outer;
    for (i64 o = 0; o < outer; ++o) {
      cursors[o] = bounds[o * tasks + task.index];
      ends[o] = bounds[o * tasks + task.index + 1];
    }
    for (i64 i = task.first(inner), last = task.last(inner); i < last; ++i) {
      for (i64 o = 0, count = outer; o < count; ++o) {
        typename Step::Values run;
        if (!step.locate(context, hoisted, i, o, run)) return false;
        const i64 left = ends[o] - cursors[o];
        i64 bytes;
        if (__builtin_mul_overflow(run.length, row_bytes, &bytes) || bytes > left) return false;
        char* const to = move.target.data + cursors[o];
        const char* const from = move.source.data + run.from * row_bytes;
        cursors[o] += bytes;
        if (JF_LIKELY(run.copied >= run.length && bytes + kLine <= min(left, source_end - from))) {
          i64 at = 0;
          do {
            prefetch_to_write(to + at, kAhead);
            for (i64 k = 0; k < kLine; k += kBlock) copy_block<kBlock>(to + at + k, from + at + k);
          } while ((at += kLine) < bytes);
        } else if (bytes) {
          write_run<kBlock>(to, from, run.copied * row_bytes, 0, bytes, {to + left, source_end});
        }
      }
    }
    return memcmp(cursors, ends, outer * sizeof(i64)) == 0;
  }
};

// Checks and copies each run in one pass. `at` is not trusted: it gives only the starts of the
// streams, and each must end where the next begins. False if they do not, or if a check fails.
template <class Step>
bool copy_at_places(Device& device, const Step& step, i64 count, i64 inner, const Move& move) {
  constexpr i64 kMostStreams = 1024;  // with more, each would leave the cache before its next turn
  constexpr i64 kGap = 512;           // between the cursors of two tasks, as in partition.cpp
  const i64 row_bytes = move.source.row_bytes(), bytes = move.target.rows * row_bytes;
  if (count == 0 || bytes == 0 || bytes / count > kLongCopy) return false;
  const i64 outer = count / inner, stride = 2 * outer + kGap;
  const i64 tasks = device.tasks_for(saturating_add(bytes, saturating_mul(count, kCopyCost)));
  if (outer > kMostStreams || tasks > inner) return false;
  const Streams streams{outer, inner, tasks, device.call.host_array<i64>(outer * tasks + 1)};

  Failure failure;
  Context<> context{failure};
  const auto hoisted = step.hoist(0);
  for (i64 stream = 0, before = 0; stream < outer * tasks; ++stream) {
    const i64 first = Task{stream % tasks, tasks, failure}.first(inner);
    typename Step::Values run;
    if (!step.locate(context, hoisted, first, stream / tasks, run)) return false;
    if (run.at < before || run.at > (stream ? move.target.rows : 0)) return false;
    streams.bounds[stream] = (before = run.at) * row_bytes;
  }
  streams.bounds[outer * tasks] = bytes;

  i64* const cursors = device.call.host_array<i64>(tasks * stride);
  return !device.attempt(tasks, [&](const Task& task) {
    const bool copied = with_isa([&](auto isa) {
      return streams.copy<decltype(isa)::kBytes>(step, task, move, cursors + task.index * stride);
    });
    if (!copied) record(task.failure, 0);
  });
}

// Either copies the runs, and returns true, or scans them for pack_runs().
template <class Step>
bool copy_or_scan(Device& device, const Step& step, i64 count, const Tensor& starts, i64 inner,
                  const Move& move) {
  if (copy_at_places(device, step, count, inner, move)) return true;
  scan(device, step, count, starts);
  return false;
}

}  // namespace jf
