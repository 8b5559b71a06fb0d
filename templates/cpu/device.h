// The CPU as the patterns see it: tasks on torch's threads, and a way for a check to fail in one.
#pragma once

#include "cpu/isa.h"
#include "cpu/integer_tile.h"
#include "include/call.h"
#include "include/dispatch.h"

#define JF_ON_CPU 1

namespace jf {

[[gnu::cold]] void record(Failure& failure, int site, i64 = 0, i64 = 0, i64 = 0, i64 = 0, i64 = 0,
                          i64 = 0);

// What a step's functions are given. A mode of -1 is told at run time.
template <class Target = Portable, int kMode = -1>
struct Context {
  Failure& failure;

  template <class... Values>
  JF_INLINE bool fail(int site, Values... values) const {
    record(failure, site, i64(values)...);
    return false;
  }

  template <class Hoisted>
  JF_INLINE bool in_mode(const Hoisted& hoisted, int bit) const {
    return (kMode < 0 ? hoisted.mode : kMode) >> bit & 1;
  }

  template <class Table>
  JF_INLINE i64 search(const Table& searcher, u64 key) const {
    return searcher.find(Target{}, key);
  }
};

// Task `index` of `count` gets [first, last) of some range.
struct Task {
  i64 index, count;
  Failure& failure;

  i64 first(i64 size) const { return share(size, index); }
  i64 last(i64 size) const { return share(size, index + 1); }
  i64 share(i64 size, i64 tasks) const { return size / count * tasks + min(size % count, tasks); }
};

class Device {
 public:
  // A loop that only checks costs as little by itself as inside another.
  static constexpr bool kCarriesChecks = false;

  explicit Device(Call& call) : call(call) {}

  // How many tasks to make of work that takes about as long as copying `bytes`.
  i64 tasks_for(i64 bytes) const;

  // A task stops at its first failed check. Tasks cover the work in order, so raising the failure
  // of the first that has one gives the same error for any number of threads. A task may throw
  // std::bad_alloc, and nothing else.
  template <class Run>
  void run(i64 tasks, const Run& run) {
    raise_if(attempt(tasks, run));
  }

  template <class Run>
  Failure attempt(i64 tasks, const Run& run) {
    const auto call_run = [](const void* f, const Task& task) {
      (*static_cast<const Run*>(f))(task);
    };
    return attempt(tasks, call_run, &run);
  }

  void raise_if(const Failure& failure) const {
    if (failure) raise(call.messages, failure);
  }

  template <class Step>
  void check_total(const Step& step, i64 total) const {
    Failure failure;
    Context<> context{failure};
    step.check_total(context, total);
    raise_if(failure);
  }

  // Kernels read the host's lists where they are.
  template <class T>
  const Span<T>& share(const Span<T>& list) const {
    return list;
  }

  Call& call;

 private:
  Failure attempt(i64 tasks, void (*run)(const void*, const Task&), const void* context);
};

inline Tensor temporary(Device& device, DType dtype, i64 count) {
  char* data = static_cast<char*>(device.call.host_memory(count, bytes_of(dtype)));
  return {data, nullptr, count, 1, 1, -1, 1, dtype, true};
}

void run_on_device(Call& call, const char* const* messages, void (*run)(Call&, Device&));

// Calls `use(step, index, values)` for each iteration in [first, last). False if a check failed.
template <class Step, class Use>
JF_INLINE bool for_each_computed(const Step& shared, Failure& failure, i64 first, i64 last,
                                 Use use) {
  if (first >= last) return true;
  const Step step = shared;  // a local copy, which no store can alias
  const auto hoisted = step.hoist(0);
  if constexpr (kHasTiles<Step>) {
    for (i64 size; (size = min(last - first, IntegerTile::kSize)) >= IntegerTile::kFewest;
         first += size) {
      IntegerTile integers(first, size);
      typename Step::Columns columns;
      if (!step.compute_tile(integers, hoisted, columns)) break;
      for (i64 k = 0; k < size; ++k) {
        typename Step::Values values = columns[k];
        use(step, first + k, values);
      }
    }
  }
  Context<> context{failure};
  for (i64 index = first; index < last; ++index) {
    typename Step::Values values;
    if (!step.compute(context, hoisted, index, values)) return false;
    use(step, index, values);
  }
  return true;
}

}  // namespace jf
