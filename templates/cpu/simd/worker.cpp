#include "cpu/simd/worker.h"

#include <sched.h>
#include <stdlib.h>

#include <atomic>
#include <mutex>
#include <new>

#include "cpu/streams.h"

namespace jf {
namespace {

// A loop that any worker can help with.
struct SharedLoop {
  i64 start, stop, chunk, chunks;
  Worker::Chunk run;
  const void* body;
  char* results;
  i64 result_stride;
  std::atomic<i64> taken{0};
  std::atomic<int> helpers{0};
  SharedLoop* next = nullptr;
};

}  // namespace

class Team {
 public:
  Team(const Work& work, i64 tasks) : stop_(work.count), tasks_(tasks), taken_(0) {}

  bool alone() const { return tasks_ == 1; }
  bool out_of_memory() const { return out_of_memory_; }

  // Shares get smaller towards the end, so that the workers finish together.
  bool take(i64& first, i64& last) {
    first = taken_.load(std::memory_order_relaxed);
    do {
      if (first == stop_ || out_of_memory_) return false;
      last = alone() ? stop_ : first + ceil_div(stop_ - first, 4 * tasks_);
    } while (!taken_.compare_exchange_weak(first, last));
    return true;
  }

  // A worker waits only for those that have begun, so tasks may also run one after the other.
  void work(Worker& worker, int tables, void (*kernel)(const void*, Worker&), const void* step) {
    ++busy_;
    try {
      if (worker.take_more()) kernel(step, worker);
    } catch (const std::bad_alloc&) {
      out_of_memory_ = true;
    }
    for (--busy_; busy_ > 0;) {
      if (!help(worker)) sched_yield();
    }
    finish_streams();
    for (int slot = 0; slot < tables; ++slot) free(worker.slots_[slot].data);
    free(worker.parts_.data);
  }

  void finish(SharedLoop& loop, Worker& owner) {
    if (alone()) return take_chunks(loop, owner);
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      loop.next = open_.exchange(&loop);
    }
    take_chunks(loop, owner);
    close(loop);
    while (loop.helpers > 0) sched_yield();
  }

 private:
  void take_chunks(SharedLoop& loop, Worker& worker) {
    // Neighbouring chunks stay with one worker, whose prefetches run on into the next.
    const i64 run = alone() ? loop.chunks : ceil_div(loop.chunks, 16 * tasks_);
    try {
      for (i64 begin; (begin = loop.taken.fetch_add(run)) < loop.chunks;) {
        for (i64 k = begin; k < min(begin + run, loop.chunks); ++k) {
          const i64 first = loop.start + k * loop.chunk;
          const i64 last = k + 1 < loop.chunks ? first + loop.chunk : loop.stop;
          loop.run(loop.body, worker, first, last, loop.results + k * loop.result_stride);
        }
      }
    } catch (const std::bad_alloc&) {
      out_of_memory_ = true;
    }
  }

  bool help(Worker& worker) {
    if (!open_) return false;
    SharedLoop* loop;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      for (loop = open_; loop && loop->taken >= loop->chunks;) loop = loop->next;
      if (!loop) return false;
      ++loop->helpers;
    }
    take_chunks(*loop, worker);
    --loop->helpers;
    return true;
  }

  void close(SharedLoop& loop) {
    const std::lock_guard<std::mutex> lock(mutex_);
    SharedLoop* before = open_;
    if (before == &loop) return open_.store(loop.next);
    while (before->next != &loop) before = before->next;
    before->next = loop.next;
  }

  const i64 stop_, tasks_;
  std::atomic<i64> taken_;
  std::atomic<int> busy_{0};  // workers that may still open a loop
  std::atomic<bool> out_of_memory_{false};
  std::mutex mutex_;
  std::atomic<SharedLoop*> open_{nullptr};
};

bool Worker::take_more() {
  first = last;
  if (first == taken_ && !team_.take(first, taken_)) return false;
  last = first + min(taken_ - first, kChunk);
  return true;
}

void Worker::grow(Slot& slot, u64 count, i64 bytes_each) {
  free(slot.data);
  slot = {};
  if (count > u64(INT64_MAX) / 4 / bytes_each) throw std::bad_alloc();
  const i64 capacity = max<i64>((count + count / 4 + 1) * bytes_each, 512);
  if (posix_memalign(&slot.data, kPadding, capacity + kPadding)) throw std::bad_alloc();
  slot.capacity = capacity;
}

void Worker::extend(Slot& slot, u64 count, i64 bytes_each) {
  Slot larger = {};
  grow(larger, count, bytes_each);
  memset(larger.data, 0, larger.capacity);
  if (slot.data) memcpy(larger.data, slot.data, slot.capacity);
  free(slot.data);
  slot = larger;
}

void Worker::run(i64 start, i64 stop, i64 chunk, Chunk run, const void* body, void* result,
                 i64 bytes, Merge merge) {
  if (!merge && team_.alone()) return run(body, *this, start, stop, nullptr);
  const i64 chunks = (u64(stop) - u64(start) - 1) / chunk + 1, stride = ceil_div(bytes, kPadding) * kPadding;
  if (saturating_mul(chunks, stride) > parts_.capacity) grow(parts_, chunks, stride);
  char* const parts = static_cast<char*>(parts_.data);
  SharedLoop loop{start, stop, chunk, chunks, run, body, parts, stride};
  team_.finish(loop, *this);
  if (team_.out_of_memory()) throw std::bad_alloc();
  if (bytes == 0) return;
  // In pairs, so that the rounding error of a sum grows with the logarithm of its length.
  for (i64 gap = 1; gap < chunks; gap *= 2) {
    for (i64 k = 0; k + gap < chunks; k += 2 * gap) {
      merge(parts + k * stride, parts + (k + gap) * stride, bytes);
    }
  }
  memcpy(result, parts, bytes);
}

i64 bytes_touched(std::initializer_list<Tensor> walked, std::initializer_list<Tensor> indices,
                  std::initializer_list<Tensor> gathered, i64 times, i64 sliced) {
  i64 elements = 0, for_each_index = 1;
  for (const Tensor& table : gathered) {
    for_each_index = saturating_add(for_each_index, max(table.width, sliced));
  }
  for (const Tensor& tensor : walked) elements = saturating_add(elements, tensor.numel());
  for (const Tensor& tensor : indices) {
    elements = saturating_add(elements, saturating_mul(tensor.numel(), for_each_index));
  }
  return saturating_mul(elements, times * sizeof(float));
}

void run_team(Device& device, const Work& work, void (*kernel)(const void*, Worker&),
              const void* step) {
  if (work.count <= 0) return;
  const i64 tasks = device.tasks_for(work.bytes), stride = ceil_div(work.tables, 4) * 4;
  Worker::Slot* const slots = device.call.host_array<Worker::Slot>(tasks * stride);
  for (i64 slot = 0; slot < tasks * stride; ++slot) slots[slot] = {};
  Team team(work, tasks);
  device.run(tasks, [&](const Task& task) {
    Worker worker(team, slots + task.index * stride);
    team.work(worker, work.tables, kernel, step);
  });
  if (team.out_of_memory()) device.call.out_of_memory("the values of a loop");
}

}  // namespace jf
