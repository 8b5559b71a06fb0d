// How the threads share a step that computes on rows.
//
// Each worker takes outer iterations a few at a time. A loop directly inside one is cut into chunks
// of a fixed size, and workers that have run out of iterations help with them. Chunks are combined
// in order, so a giant bag uses every thread and the result does not depend on their number.
#pragma once

#include <initializer_list>

#include "cpu/device.h"

// For the body of a shared loop, which is called in two places and should be compiled once.
#define JF_CHUNK __attribute__((noinline)) JF_FLATTEN

namespace jf {

// Values by the variable of a loop, which counts from `start`.
template <class T>
struct Table {
  T* data;
  i64 start;

  JF_INLINE T& operator[](i64 index) const { return data[index - start]; }
};

class Team;

class Worker {
 public:
  static constexpr i64 kChunk = 256;  // a multiple of every vector's lanes
  static constexpr i64 kNestedChunk = 16;  // for a loop with loops in it, which reduces nothing
  static constexpr i64 kPadding = 64;

  // Memory that one table of the kernel uses again in every iteration.
  struct Slot {
    void* data;
    i64 capacity;  // in bytes, before the padding
  };

  // One chunk of a loop. If the loop is a reduction, the chunk's own result goes to `result`.
  using Chunk = void (*)(const void* body, Worker&, i64 first, i64 last, void* result);
  using Merge = void (*)(void* total, const void* part, i64 bytes);

  Worker(Team& team, Slot* slots) : team_(team), slots_(slots) {}

  // The outer iterations that are this worker's for now: a chunk at most.
  i64 first = 0, last = 0;
  bool take_more();

  // A whole vector may be read or written at any entry. Throws if there is no memory.
  template <class T>
  JF_INLINE Table<T> table(int slot, i64 start, i64 stop) {
    const u64 count = start < stop ? u64(stop) - u64(start) : 0;
    if (count >= u64(slots_[slot].capacity) / sizeof(T)) grow(slots_[slot], count, sizeof(T));
    return {static_cast<T*>(slots_[slot].data), start};
  }

  // At least `count` entries, which keep their values as it grows. New ones are zeros.
  template <class T>
  T* growing(int slot, i64 count) {
    if (u64(count) >= u64(slots_[slot].capacity) / sizeof(T))
      extend(slots_[slot], count, sizeof(T));
    return static_cast<T*>(slots_[slot].data);
  }

  // Calls `body(worker, first, last)` for parts of the range, of `chunk` iterations if it is shared.
  template <class Body>
  JF_INLINE void share(i64 start, i64 stop, i64 chunk, const Body& body) {
    if (is_short(start, stop, chunk)) return body(*this, start, stop);
    const Chunk call = [](const void* f, Worker& worker, i64 first, i64 last, void*) {
      (*static_cast<const Body*>(f))(worker, first, last);
    };
    run(start, stop, chunk, call, &body, nullptr, 0, nullptr);
  }

  // Combines the rows that `body(worker, first, last, row)` gives for the chunks of the range.
  template <class Reducer, class T, class Body>
  JF_INLINE void reduce_rows(i64 start, i64 stop, Table<T> row, i64 width, const Body& body) {
    if (is_short(start, stop, kChunk)) return body(*this, start, stop, row);
    const Chunk call = [](const void* f, Worker& worker, i64 first, i64 last, void* result) {
      (*static_cast<const Body*>(f))(worker, first, last, Table<T>{static_cast<T*>(result), 0});
    };
    run(start, stop, kChunk, call, &body, row.data, width * sizeof(T), Reducer::template merge<T>);
  }

  // Combines the numbers that `body(worker, first, last)` returns for the chunks of the range.
  template <class Reducer, class T, class Body>
  JF_INLINE T reduce(i64 start, i64 stop, const Body& body) {
    if (is_short(start, stop, kChunk)) return body(*this, start, stop);
    const Chunk call = [](const void* f, Worker& worker, i64 first, i64 last, void* result) {
      *static_cast<T*>(result) = (*static_cast<const Body*>(f))(worker, first, last);
    };
    T total;
    run(start, stop, kChunk, call, &body, &total, sizeof(T), Reducer::template merge<T>);
    return total;
  }

  // `row` has the sums of a piece of a range, and is left with those of all pieces so far.
  template <class T>
  [[gnu::noinline]] void add_piece(int slot, T* row, i64 width, bool is_first) {
    const Table<double> totals = table<double>(slot, 0, width);
    for (i64 k = 0; k < width; ++k) row[k] = T(totals[k] = (is_first ? 0 : totals[k]) + row[k]);
  }

 private:
  JF_INLINE static bool is_short(i64 start, i64 stop, i64 chunk) {
    return JF_LIKELY(stop <= start || u64(stop) - u64(start) <= u64(chunk));
  }

  void run(i64 start, i64 stop, i64 chunk, Chunk, const void* body, void* result, i64 bytes, Merge);
  [[gnu::cold]] static void grow(Slot& slot, u64 count, i64 bytes_each);
  [[gnu::cold]] static void extend(Slot& slot, u64 count, i64 bytes_each);

  Team& team_;
  Slot* slots_;
  i64 taken_ = 0;    // where the iterations end that it has taken from the team
  Slot parts_ = {};  // the results of a reduction's chunks

  friend class Team;
};

// What a step is to the team: `count` outer iterations, which together take about as long as
// copying `bytes`, and a kernel that uses `tables` slots.
struct Work {
  i64 count, bytes;
  int tables;
};

// For a step that goes through the tensors in `walked`, and reads a row of each in `gathered` for
// each entry of those in `indices`. It does so about `times` times. A row has `sliced` elements, if
// its tensor is flat.
i64 bytes_touched(std::initializer_list<Tensor> walked, std::initializer_list<Tensor> indices,
                  std::initializer_list<Tensor> gathered, i64 times, i64 sliced = 0);

void run_team(Device& device, const Work& work, void (*kernel)(const void* step, Worker&),
              const void* step);

}  // namespace jf
