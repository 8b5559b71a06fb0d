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

// A run of `bytes` for each of `count` streams, made of the `period` bytes at its row of the source.
struct EqualRuns {
  i64 count, bytes, period;
  i64 written;               // so far, of each stream
  const i64* starts;         // of the streams, in bytes
  const long long* sources;  // not an i64, so that storing these changes nothing that a step reads
};

void copy_equal_runs(const Move& move, const EqualRuns& runs);

// For a loop that leaves it to a later one to say what is wrong, and so need not keep the values.
struct Unreported : Context<> {
  template <class... Values>
  JF_INLINE bool fail(int site, Values...) const {
    return Context::fail(site);
  }
};

// The runs of a step that says where each goes. A task has some values of the inner loop's `i`, and
// takes all of the outer loop's `o` for each, so a transposed source is read in its own order. What
// it writes for one `o` is a stream.
struct Streams {
  i64 outer, inner, tasks;
  i64* bounds;  // [o * tasks + task]: the byte at which each starts, and then the end

  // Copies for as long as all streams get runs of one length, as in a transposition, and returns the
  // `i` at which they do not. What `locate` does not take from `o` then leaves the loop.
  template <class Step>
  i64 copy_in_step(const Step step, const Task& task, const Move& move, i64* cursors,
                   long long* sources) const {
    constexpr i64 kFewest = 8;  // streams that are worth a call for each `i`
    const auto hoisted = step.hoist(0);
    Unreported context{{task.failure}};
    const i64 row_bytes = move.source.row_bytes(), count = outer;
    EqualRuns runs{count, 0, 0, 0, cursors, sources};
    i64 room = INT64_MAX, i = task.first(inner);
    for (i64 o = 0; o < count; ++o) room = min(room, cursors[count + o] - cursors[o]);
    for (const i64 last = count < kFewest ? i : task.last(inner); i < last; ++i) {
      typename Step::Values first, run;
      if (!step.locate(context, hoisted, i, 0, first)) break;
      i64 o = 0;
      for (; o < count && step.locate(context, hoisted, i, o, run); ++o) {
        if (run.length != first.length || run.copied != first.copied) break;
        sources[o] = run.from;
      }
      if (o < count || __builtin_mul_overflow(first.length, row_bytes, &runs.bytes)) break;
      if (runs.bytes > room - runs.written) break;
      runs.period = first.copied * row_bytes;
      copy_equal_runs(move, runs);
      runs.written += runs.bytes;
    }
    for (i64 o = 0; o < count; ++o) cursors[o] += runs.written;
    return i;
  }

  // From `i` on. False if a check failed, or if the runs do not fill the task's streams exactly.
  template <int kBlock, class Step>
  JF_INLINE bool copy(const Step step, const Task& task, const Move move, i64* cursors,
                      i64 i) const {
    constexpr i64 kAhead = 256;  // bytes
    const auto hoisted = step.hoist(0);
    Unreported context{{task.failure}};
    const i64 row_bytes = move.source.row_bytes();
    const char* const source_end = move.source.data + move.source.rows * row_bytes;
    const i64* const ends = cursors + outer;
    for (const i64 last = task.last(inner); i < last; ++i) {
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
  Unreported context{{failure}};
  const auto hoisted = step.hoist(0);
  for (i64 stream = 0, before = 0; stream < outer * tasks; ++stream) {
    const i64 first = Task{stream % tasks, tasks, failure}.first(inner);
    typename Step::Values run;
    if (!step.locate(context, hoisted, first, stream / tasks, run)) return false;
    if (before > run.at || run.at > (stream ? move.target.rows : 0)) return false;
    streams.bounds[stream] = (before = run.at) * row_bytes;
  }
  streams.bounds[outer * tasks] = bytes;

  i64* const cursors = device.call.host_array<i64>(tasks * stride);
  long long* const sources = device.call.host_array<long long>(tasks * stride);
  return !device.attempt(tasks, [&](const Task& task) {
    i64* const own = cursors + task.index * stride;  // and then the streams' ends
    for (i64 o = 0; o < outer; ++o) {
      own[o] = streams.bounds[o * tasks + task.index];
      own[outer + o] = streams.bounds[o * tasks + task.index + 1];
    }
    const i64 i = streams.copy_in_step(step, task, move, own, sources + task.index * stride);
    const bool copied = with_isa([&](auto isa) {
      return streams.copy<decltype(isa)::kBytes>(step, task, move, own, i);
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
