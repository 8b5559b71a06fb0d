// What is sorted is words: the leading bits of a key's distance from the least key, above the key's
// position. The few keys that those bits do not tell apart are then sorted again among themselves.
// So narrow ranges take few passes, and 64-bit keys cost little more than 32-bit ones.
#include "cpu/segment_sort.h"

#include "cpu/ragged.h"

namespace jf {
namespace {

constexpr i64 kElementCost = 64, kSegmentCost = 256;  // in bytes copied
constexpr int kTagIndexBits = 8, kTagKeyBits = 31 - kTagIndexBits;
constexpr int kMostDigitBits = 11;
constexpr int kSpareKeyBits = 13;  // beyond those that count the keys; they make ties rare

struct Words {
  i64 *words, *spare;
  i64 count;
  int position_bits;
};

// A word's place is the number of smaller ones. That is quadratic, but has no branch to mispredict
// and compares a vector of 32-bit tags at once.
template <int kBytes>
JF_INLINE void sort_by_counting(const Words& run) {
  typedef int32_t Tags __attribute__((vector_size(kBytes), may_alias));
  constexpr int kLanes = kBytes / 4;
  alignas(64) int32_t tags[(1 << kTagIndexBits) + 2 * kLanes], places[1 << kTagIndexBits];
  const int count = run.count;
  for (int j = 0; j < count; ++j) {
    tags[j] = (run.spare[j] = run.words[j]) >> run.position_bits << kTagIndexBits | j;
  }
  memset(tags + count, 0, 2 * kBytes);
  for (int first = 0; first < count; first += 2 * kLanes) {
    const Tags* const own = reinterpret_cast<const Tags*>(tags + first);
    Tags low{}, high{};
    for (int j = 0; j < count; ++j) {
      low -= tags[j] < own[0];
      high -= tags[j] < own[1];
    }
    reinterpret_cast<Tags*>(places + first)[0] = low;
    reinterpret_cast<Tags*>(places + first)[1] = high;
  }
  for (int j = 0; j < count; ++j) run.words[places[j]] = run.spare[j];
}

void sort_by_digits(const Words& run, int key_bits) {
  const i64 count = run.count;
  const int passes = ceil_div(key_bits, min(kMostDigitBits, bit_width(count)));
  const int digit_bits = ceil_div(key_bits, passes), mask = (1 << digit_bits) - 1;
  i64 *from = run.words, *to = run.spare;
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = run.position_bits + pass * digit_bits;
    i64 next[1 << kMostDigitBits];
    memset(next, 0, sizeof(i64) << digit_bits);
    for (i64 j = 0; j < count; ++j) ++next[from[j] >> shift & mask];
    for (i64 digit = 0, start = 0; digit <= mask; ++digit) {
      start += next[digit];
      next[digit] = start - next[digit];
    }
    for (i64 j = 0; j < count; ++j) {
      const i64 word = from[j];
      to[next[word >> shift & mask]++] = word;
    }
    i64* const filled = to;
    to = from;
    from = filled;
  }
  if (from != run.words) memcpy(run.words, from, count * sizeof(i64));
}

// Turns positions into words, and sorts those. Returns whether they leave out bits of the keys.
template <int kBytes>
JF_INLINE bool sort_words(const i64* keys, const Words run) {
  i64 least = INT64_MAX, most = INT64_MIN;
  for (i64 j = 0; j < run.count; ++j) {
    const i64 key = run.spare[j] = keys[run.words[j]];
    least = min(least, key);
    most = max(most, key);
  }
  if (least == most) return false;
  const bool few = run.count <= 4 * kBytes;
  const int bits = bit_width(u64(most) - least);
  const int wanted = few ? kTagKeyBits : bit_width(run.count) + kSpareKeyBits;
  const int kept = min(min(bits, wanted), 63 - run.position_bits);
  for (i64 j = 0; j < run.count; ++j) {
    run.words[j] |= (u64(run.spare[j]) - least) >> (bits - kept) << run.position_bits;
  }
  few ? sort_by_counting<kBytes>(run) : sort_by_digits(run, kept);
  return kept < bits;
}

// `words` comes as ascending positions in `keys`, and leaves with them in the order of their keys.
void sort_positions(const i64* keys, const Words run) {
  if (run.count < 2) return;
  const i64 mask = (i64{1} << run.position_bits) - 1;
  const bool ties = with_isa([&](auto isa) {
    u64 nearest = ~u64{0};
    if (sort_words<decltype(isa)::kBytes>(keys, run)) {
      for (i64 j = 1; j < run.count; ++j) {
        nearest = min<u64>(nearest, run.words[j] ^ run.words[j - 1]);
      }
    }
    if (nearest <= u64(mask)) return true;
    for (i64 j = 0; j < run.count; ++j) run.words[j] &= mask;
    return false;
  });
  for (i64 first = 0, last = 0; ties && first < run.count; first = last) {
    const i64 head = run.words[first];
    while (last < run.count && (run.words[last] ^ head) <= mask) run.words[last++] &= mask;
    if (last - first > 1) {
      sort_positions(keys, {run.words + first, run.spare, last - first, run.position_bits});
    }
  }
}

// Each array has room for a task's longest segment.
struct Scratch {
  i64 *keys, *words, *spare;
};

// Leaves in `words` the positions of the `limit` first keys, and of a few more. Among the minima of
// interleaved groups, the one at that rank bounds them all.
i64 choose_candidates(const Scratch& scratch, i64 count, i64 limit, i64 groups) {
  const i64* const keys = scratch.keys;
  i64 *const words = scratch.words, *const minima = scratch.spare + groups;
  with_isa([=](auto) {
    for (i64 group = 0; group < groups; ++group) minima[group] = keys[words[group] = group];
    for (i64 first = groups; first < count; first += groups) {
      const i64 size = min(groups, count - first);
      for (i64 j = 0; j < size; ++j) minima[j] = min(minima[j], keys[first + j]);
    }
  });
  sort_positions(minima, {words, scratch.spare, groups, bit_width(groups)});
  const i64 bound = minima[words[limit - 1]];
  i64 chosen = 0;
  for (i64 j = 0; j < count; ++j) {
    words[chosen] = j;
    chosen += keys[j] <= bound;
  }
  return chosen;
}

template <class T>
void read_keys(const SegmentSort& sort, i64 start, i64 count, i64* keys) {
  with_isa([=, from = sort.keys.as<T>() + start, flip = -i64(sort.descending)](auto) {
    for (i64 j = 0; j < count; ++j) keys[j] = sort_key(from[j]) ^ flip;
  });
}

void leave_empty(const SegmentSort& sort, i64 first, i64 last) {
  for (const Tensor* output : {&sort.order, &sort.positions}) {
    if (output->present && first < last) {
      memset(output->as<i64>() + first, -1, (last - first) * sizeof(i64));
    }
  }
}

void sort_segment(const SegmentSort& sort, const Scratch& scratch, i64 segment, i64 start,
                  i64 count) {
  dispatch(among_numbers(sort.keys),
           [&](auto key) { read_keys<decltype(key)>(sort, start, count, scratch.keys); });
  const bool limited = sort.limit >= 0;
  const i64 kept = limited ? min(count, sort.limit) : count, groups = (2 * kept + 15) / 16 * 16;
  i64 *const words = scratch.words, candidates = count;
  if (kept && count >= 4 * groups) {
    candidates = choose_candidates(scratch, count, kept, groups);
  } else {
    for (i64 j = 0; j < count; ++j) words[j] = j;
  }
  sort_positions(scratch.keys, {words, scratch.spare, candidates, bit_width(count)});

  const i64 slot = limited ? segment * sort.limit : start;
  if (sort.positions.present) memcpy(sort.positions.as<i64>() + slot, words, kept * sizeof(i64));
  if (sort.order.present) {
    i64* const order = sort.order.as<i64>() + slot;
    for (i64 j = 0; j < kept; ++j) order[j] = start + words[j];
  }
  if (limited) leave_empty(sort, slot + kept, slot + sort.limit);
}

// Calls `use` with the size of a row, which is a constant if the row is one small element.
template <class Use>
void with_row_bytes(i64 bytes, Use use) {
  if (bytes == 8) return use(std::integral_constant<i64, 8>{});
  if (bytes == 4) return use(std::integral_constant<i64, 4>{});
  if (bytes == 2) return use(std::integral_constant<i64, 2>{});
  if (bytes) use(bytes);
}

// Calls `use(j, order[j], row_bytes)` for each slot.
template <class Use>
void for_slots(Device& device, const Tensor& order, i64 row_bytes, Use use) {
  const i64 slots = order.numel();
  device.run(device.tasks_for(saturating_mul(slots, row_bytes + 16)), [&](const Task& task) {
    with_row_bytes(row_bytes, [use, &task, slots, rows = order.as<i64>()](auto bytes) {
      const i64 last = task.last(slots);
      for (i64 j = task.first(slots); j < last; ++j) use(j, rows[j], bytes);
    });
  });
}

}  // namespace

void segment_sort(Device& device, const SegmentSort& sort) {
  if (sort.slots() == 0) return;
  if (sort.segments == 0) return leave_empty(sort, 0, sort.slots());
  Call& call = device.call;
  i64* const starts = call.host_array<i64>(sort.segments + 1);
  const IndexArray table(sort.starts);
  for (i64 s = 0; s <= sort.segments; ++s) {
    starts[s] = table.present ? table[s] : s * sort.keys.numel();
  }
  const i64 end = starts[sort.segments];
  if (sort.limit < 0) {
    leave_empty(sort, 0, starts[0]);
    leave_empty(sort, end, sort.slots());
  }

  struct Share {
    i64 first, last;
    Scratch scratch;
  };
  const RaggedWork work{{starts, sort.segments, end}, kElementCost, kSegmentCost};
  const i64 tasks = device.tasks_for(work.cost());
  Share* const shares = call.host_array<Share>(tasks);
  for (i64 task = 0; task < tasks; ++task) {
    const i64 first = work.cut(task, tasks).segment, last = work.cut(task + 1, tasks).segment;
    i64 longest = 0;
    for (i64 s = first; s < last; ++s) longest = max(longest, starts[s + 1] - starts[s]);
    const auto array = [&] { return call.host_array<i64>(longest); };
    shares[task] = {first, last, {array(), array(), array()}};
  }
  device.run(tasks, [&](const Task& task) {
    const Share& share = shares[task.index];
    for (i64 s = share.first; s < share.last; ++s) {
      sort_segment(sort, share.scratch, s, starts[s], starts[s + 1] - starts[s]);
    }
  });
}

void take_rows(Device& device, const Tensor& order, const Move& move) {
  if (move.target.numel() == 0) return;
  const auto take = [to = move.target.data, from = move.source.data](i64 j, i64 row, auto bytes) {
    row < 0 ? memset(to + j * bytes, 0, bytes) : memcpy(to + j * bytes, from + row * bytes, bytes);
  };
  for_slots(device, order, move.target.row_bytes(), take);
}

void return_rows(Device& device, const Tensor& order, const Move& move) {
  if (move.source.numel() == 0) return;
  const i64 all = move.source.rows * move.source.row_bytes();
  device.run(device.tasks_for(all), [&](const Task& task) {
    memset(move.source.data + task.first(all), 0, task.last(all) - task.first(all));
  });
  const auto put = [to = move.source.data, from = move.target.data](i64 j, i64 row, auto bytes) {
    if (row >= 0) memcpy(to + row * bytes, from + j * bytes, bytes);
  };
  for_slots(device, order, move.target.row_bytes(), put);
}

}  // namespace jf
