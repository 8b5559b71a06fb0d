#include "cpu/segment_return.h"

#include "cpu/runs.h"

namespace jf {
namespace {

// Writes a task's share of the target from front to back, in whole blocks. A block may overrun
// within that share, as what follows is written later.
template <int kBlock>
class Writer {
 public:
  Writer(char* to, char* limit, const char* source_end)
      : to_(to), limit_(limit), source_end_(source_end) {}

  JF_INLINE void zeros(i64 bytes) { fill<kAlways>(0, bytes); }

  JF_INLINE void copy(const char* from, i64 bytes) {
    if (bytes + kAlways <= min(limit_ - to_, source_end_ - from)) {
      for (i64 at = 0; at < kAlways; at += kBlock) copy_block<kBlock>(to_ + at, from + at);
      for (i64 at = kAlways; at < bytes; at += kBlock) copy_block<kBlock>(to_ + at, from + at);
    } else {
      memcpy(to_, from, bytes);
    }
    to_ += bytes;
  }

  template <class Word>
  JF_INLINE void repeat(const char* from, i64 count) {
    Word word;
    memcpy(&word, from, sizeof(word));
    constexpr u64 kEachPlace = ~u64{0} / Word(~Word{0});
    fill<sizeof(word) == 8 ? 128 : 24 * sizeof(word)>(word * kEachPlace, count * sizeof(word));
  }

 private:
  // So many bytes are written whatever the length, so that no branch depends on a short one.
  static constexpr i64 kAlways = 64;

  template <i64 kFirst>
  JF_INLINE void fill(u64 pattern, i64 bytes) {
    typedef u64 Pair __attribute__((vector_size(16), aligned(1), may_alias));
    const Pair pair = {pattern, pattern};
    const auto store = [&](i64 first, i64 size) {
      for (i64 at = 0; at < size; at += 16) *reinterpret_cast<Pair*>(to_ + first + at) = pair;
    };
    if (bytes + 128 <= limit_ - to_) {
      store(0, kFirst);
      for (i64 at = kFirst; at < bytes; at += 64) store(at, 64);
    } else {
      i64 at = 0;
      for (; at + 16 <= bytes; at += 16) store(at, 16);
      memcpy(to_ + at, &pair, bytes - at);
    }
    to_ += bytes;
  }

  char *to_, *limit_;
  const char* source_end_;
};

// Writes rows [row, last), with `write(writer, run, packed row, rows)` for those in a run.
template <class Write>
void return_rows_by(const Segments& shared, const Move& forward, i64 row, i64 last, Write write) {
  const struct {
    const Segments& runs;
    i64 operator[](i64 index) const { return run_at(runs, index).from; }
  } froms{shared};
  const i64 first = last_at_most(froms, 0, shared.count - 1, row);
  i64 packed = shared.chunk_starts[first / Segments::kChunk];
  for (i64 index = first - first % Segments::kChunk; index < first; ++index) {
    packed += run_at(shared, index).length;
  }
  const i64 row_bytes = forward.source.row_bytes();
  char* const data = forward.source.data;
  const char* const packed_end = forward.target.data + forward.target.rows * row_bytes;
  with_isa([&](auto isa) {
    const Segments runs = shared;
    const i64 stop = last, bytes = row_bytes;
    Writer<decltype(isa)::kBytes> writer(data + row * bytes, data + stop * bytes, packed_end);
    i64 at = row, taken = packed;
    for (i64 index = first; index < runs.count && at < stop; ++index) {
      const RunSpan run = run_at(runs, index);
      if (run.from > at) {
        writer.zeros((min(run.from, stop) - at) * bytes);
        if ((at = min(run.from, stop)) == stop) break;
      }
      const i64 rows = max<i64>(min(run.end, stop) - at, 0);
      write(writer, index, taken + min(at, run.end) - run.from, rows);
      at += rows, taken += run.length;
    }
    writer.zeros((stop - at) * bytes);
  });
}

}  // namespace

void join_chunks(Device& device, const Segments& runs, bool disordered, int disorder) {
  for (i64 index = 0, end = 0; index < runs.count;) {
    const RunSpan run = run_at(runs, index);
    if (run.from == run.end) {
      if (runs.narrow) const_cast<uint32_t&>(runs.narrow[index].from) = uint32_t(end);
      if (runs.wide) const_cast<i64&>(runs.wide[index].from) = end;
      ++index;
      continue;
    }
    if (run.from < end) device.call.fail(disorder, index);
    const i64 last = disordered ? index : min(index | (Segments::kChunk - 1), runs.count - 1);
    end = run_at(runs, last).end;
    index = last + 1;
  }
}

void return_segments(Device& device, const Segments& runs, const Move& forward, bool repeats) {
  if (forward.source.numel() == 0) return;
  const i64 rows = forward.source.rows, bytes = forward.source.row_bytes();
  const char* const packed = forward.target.data;
  device.run(device.tasks_for(rows * bytes + runs.count * kRunCost), [&](const Task& task) {
    const auto with = [&](auto write) {
      return_rows_by(runs, forward, task.first(rows), task.last(rows), write);
    };
    const auto with_word = [&](auto word) {
      with([=](auto& writer, i64 run, i64, i64 count) {
        writer.template repeat<decltype(word)>(packed + run * sizeof(word), count);
      });
    };
    if (!repeats) {
      return with([=](auto& writer, i64, i64 row, i64 count) {
        writer.copy(packed + row * bytes, count * bytes);
      });
    }
    if (bytes == 2) return with_word(uint16_t{});
    if (bytes == 4) return with_word(uint32_t{});
    if (bytes == 8) return with_word(u64{});
    with([=](auto& writer, i64 run, i64, i64 count) {
      while (count--) writer.copy(packed + run * bytes, bytes);
    });
  });
}

}  // namespace jf
