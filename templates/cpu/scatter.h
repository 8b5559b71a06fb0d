// scatter: iteration i writes the element that it names, and no two name the same.
#pragma once

#include <utility>

#include "cpu/device.h"

namespace jf {

// There are as many iterations as places, so no place is named twice if every one is named. Each
// task marks the places that it names in a bitmap of its own.
template <class Step>
void scatter_with_bitmaps(Device& device, const Step& step, i64 count) {
  constexpr i64 kMaxTasks = 16;  // their bitmaps together take two bytes for each place
  const i64 tasks = min(device.tasks_for(saturating_mul(count, 16)), kMaxTasks);
  const i64 words = ceil_div(count, 64);
  u64* const bitmaps = device.call.host_array<u64>(tasks * words);
  device.run(tasks, [&](const Task& task) {
    u64* const named = bitmaps + task.index * words;
    memset(named, 0, words * sizeof(u64));
    for_each_computed(step, task.failure, task.first(count), task.last(count),
                      [&](const Step& local, i64, auto& values) {
                        named[u64(values.at) / 64] |= u64{1} << (values.at & 63);
                        local.store(values.at, values);
                      });
  });
  if (count == 0) return;

  if (count % 64) bitmaps[words - 1] |= ~u64{0} << count % 64;
  for (i64 task = 1; task < tasks; ++task) {
    for (i64 word = 0; word < words; ++word) bitmaps[word] |= bitmaps[task * words + word];
  }
  u64 everywhere = ~u64{0};
  for (i64 word = 0; word < words; ++word) everywhere &= bitmaps[word];
  if (everywhere == ~u64{0}) return;

  memset(bitmaps, 0, words * sizeof(u64));
  Failure failure;
  for_each_computed(step, failure, 0, count, [&](const Step& local, i64 index, auto& values) {
    const u64 bit = u64{1} << (values.at & 63);
    Context<> context{failure};
    if (bitmaps[values.at / 64] & bit) local.report_repeat(context, local.hoist(0), index, values);
    device.raise_if(failure);
    bitmaps[values.at / 64] |= bit;
  });
  device.call.refuse("an input changed during the call");
}

// Calls `use(data, mark)` with the first tensor that the step writes, and a word of its size.
template <class Step, class Use>
void with_marked(const Step& step, Use use) {
  bool done = false;
  step.for_written([&](const auto& array) {
    if (std::exchange(done, true)) return;
    array.visit([&](auto* data) {
      constexpr int kSize = sizeof(*data);
      using Word =
          std::conditional_t<kSize == 8, u64,
                             std::conditional_t<kSize == 4, uint32_t,
                                                std::conditional_t<kSize == 2, uint16_t, uint8_t>>>;
      use(reinterpret_cast<char*>(data), Word(0x9595959595959595));
    });
  });
}

// A bitmap doubles the scattered accesses. So each place first gets a mark, and if no mark is left
// in the end, all were named. One that is left may also be a value; then the bitmaps decide.
template <class Step>
void scatter(Device& device, const Step& step, i64 count) {
  if (count == 0) return;
  const i64 tasks = device.tasks_for(count);
  device.run(tasks, [&](const Task& task) {
    with_marked(step, [&](char* data, auto mark) {
      memset(data + task.first(count) * sizeof(mark), uint8_t(mark),
             (task.last(count) - task.first(count)) * sizeof(mark));
    });
  });
  device.run(tasks, [&](const Task& task) {
    for_each_computed(step, task.failure, task.first(count), task.last(count),
                      [](const Step& local, i64, auto& values) { local.store(values.at, values); });
  });
  bool* const sure = device.call.host_array<bool>(tasks);
  device.run(tasks, [&](const Task& task) {
    sure[task.index] = false;
    with_marked(step, [&](const char* data, auto mark) {
      sure[task.index] = with_isa([=, first = task.first(count), last = task.last(count)](auto) {
        decltype(mark) left = 0, word;
        for (i64 at = first; at < last; ++at) {
          memcpy(&word, data + at * sizeof(mark), sizeof(mark));
          left |= word == mark;
        }
        return !left;
      });
    });
  });
  for (i64 task = 0; task < tasks; ++task) {
    if (!sure[task]) return scatter_with_bitmaps(device, step, count);
  }
}

}  // namespace jf
