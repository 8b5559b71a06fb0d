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

  JF_INLINE void zeros(i64 bytes) {
    const char block[kBlock] = {};
    if (bytes <= kLong && has_room(bytes)) {
      blocks(bytes, [&](i64) { return block; });
    } else {
      memset(to_, 0, bytes);
    }
    to_ += bytes;
  }

  JF_INLINE void copy(const char* from, i64 bytes) {
    if (bytes <= kLong && has_room(bytes) && bytes + kAlways <= source_end_ - from) {
      blocks(bytes, [&](i64 at) { return from + at; });
    } else {
      memcpy(to_, from, bytes);
    }
    to_ += bytes;
  }

  template <class Word>
  JF_INLINE void repeat(const char* from, i64 count) {
    typedef Word Block __attribute__((vector_size(kBlock)));
    Word word;
    memcpy(&word, from, sizeof(word));
    const i64 bytes = count * sizeof(word);
    if (has_room(bytes + kAlways)) {
      const Block block = Block{} + word;
      blocks<2 * kAlways>(bytes, [&](i64) { return reinterpret_cast<const char*>(&block); });
    } else {
      for (i64 at = 0; at < bytes; at += sizeof(word)) memcpy(to_ + at, &word, sizeof(word));
    }
    to_ += bytes;
  }

 private:
  // So many bytes are written whatever the length, so that no branch depends on a short one.
  static constexpr i64 kAlways = 64, kLong = 2048;

  JF_INLINE bool has_room(i64 bytes) const { return bytes + kAlways <= limit_ - to_; }

  template <i64 kFirst = kAlways, class From>
  JF_INLINE void blocks(i64 bytes, From from) {
    for (i64 at = 0; at < kFirst; at += kBlock) copy_block<kBlock>(to_ + at, from(at));
    for (i64 at = kFirst; at < bytes; at += kBlock) copy_block<kBlock>(to_ + at, from(at));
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

void put_in_order(Device& device, const Segments& shared, int disorder) {
  device.run(device.tasks_for(shared.count * 16), [&](const Task& task) {
    const Segments runs = shared;
    const auto is_empty = [&](i64 index) {
      if (runs.copied) return runs.copied[index] == 0;
      return (runs.narrow ? runs.narrow[index].length : runs.wide[index].length) == 0;
    };
    const i64 first = task.first(runs.count), last = task.last(runs.count);
    i64 before = first - 1;
    while (before >= 0 && is_empty(before)) --before;
    i64 end = before < 0 ? 0 : run_at(runs, before).end;
    for (i64 index = first; index < last; ++index) {
      if (is_empty(index)) {
        if (runs.narrow) const_cast<uint32_t&>(runs.narrow[index].from) = uint32_t(end);
        if (runs.wide) const_cast<i64&>(runs.wide[index].from) = end;
        continue;
      }
      const RunSpan run = run_at(runs, index);
      if (run.from < end) return record(task.failure, disorder, index);
      end = run.end;
    }
  });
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
