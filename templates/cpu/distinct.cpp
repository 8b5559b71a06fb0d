// What is sorted is words: the bits in which a key differs from the others, above its position.
// Keys too wide for that take further rounds, lowest bits first. Tasks share out the positions and
// not the values, so a hot key leaves none of them idle.
#include "cpu/distinct.h"

namespace jf {
namespace {

constexpr i64 kKeyCost = 8;  // of one pass, in bytes copied
constexpr i64 kMostInserted = 24;
constexpr int kMostDigitBits = 11;

// Every key is `least` plus a number of so many `bits`, shifted left by `shift`.
struct Spread {
  i64 least;
  int shift, bits;
};

class Grouping {
 public:
  Grouping(Device& device, const Distinct& groups)
      : device_(device),
        groups_(groups),
        size_(groups.keys.numel()),
        tasks_(device.tasks_for(size_ * kKeyCost)),
        position_bits_(bit_width(size_)),
        keys_(groups.keys.as<i64>()),
        scratch_(device.call.host_array<u64>(size_)),
        words_(scratch_),
        spare_(groups.order.as<u64>()) {}

  void run() {
    if (groups_.keys.dtype != DType::Int64) widen();
    const Spread spread = survey();
    const int room = 64 - position_bits_;
    int done = 0;
    do {
      const int bits = min(spread.bits - done, room);
      pack(spread, done);
      size_ <= kMostInserted ? sort_by_insertion() : sort_by_digits(bits);
      done += bits;
    } while (done < spread.bits);
    find_runs(unpack(spread, spread.bits <= room));
  }

 private:
  // Calls `use(task, first, last)`.
  template <class Use>
  void in_parts(const Use& use) const {
    device_.run(tasks_,
                [&](const Task& task) { use(task.index, task.first(size_), task.last(size_)); });
  }

  u64 position_mask() const { return (u64{1} << position_bits_) - 1; }

  // Into `values`, which is written only when the keys are no longer needed.
  void widen() {
    i64* const wide = groups_.values.as<i64>();
    in_parts([wide, keys = AnyKeys(groups_.keys)](i64, i64 first, i64 last) {
      for (i64 j = first; j < last; ++j) wide[j] = keys[j];
    });
    keys_ = wide;
  }

  Spread survey() const {
    struct Found {
      i64 least = INT64_MAX, most = INT64_MIN;
      u64 differing = 0;
    };
    Found* const parts = device_.call.host_array<Found>(tasks_);
    in_parts([parts, keys = keys_](i64 task, i64 first, i64 last) {
      parts[task] = with_isa([=](auto) {
        Found found;
        for (i64 j = first; j < last; ++j) {
          found = {min(found.least, keys[j]), max(found.most, keys[j]),
                   found.differing | (keys[j] ^ keys[0])};
        }
        return found;
      });
    });
    Found all;
    for (const Found* part = parts; part < parts + tasks_; ++part) {
      all = {min(all.least, part->least), max(all.most, part->most),
             all.differing | part->differing};
    }
    const int shift = all.differing ? __builtin_ctzll(all.differing) : 0;
    return {all.least, shift, bit_width((u64(all.most) - all.least) >> shift)};
  }

  // With the bits above the `done` ones, by which the words are in order already.
  void pack(const Spread& spread, int done) {
    in_parts([&](i64, i64 first, i64 last) {
      const auto word_of = [keys = keys_, least = spread.least, down = spread.shift + done,
                            up = position_bits_](u64 position) {
        return (u64(keys[position]) - least) >> down << up | position;
      };
      const u64 mask = position_mask();
      u64* const words = words_;
      if (done == 0) {
        for (i64 j = first; j < last; ++j) words[j] = word_of(j);
      } else {
        for (i64 j = first; j < last; ++j) words[j] = word_of(words[j] & mask);
      }
    });
  }

  void sort_by_insertion() {
    const u64 mask = position_mask();
    for (i64 j = 1; j < size_; ++j) {
      const u64 word = words_[j];
      i64 at = j;
      for (; at && words_[at - 1] > (word | mask); --at) words_[at] = words_[at - 1];
      words_[at] = word;
    }
  }

  void sort_by_digits(int bits) {
    if (bits == 0) return;
    const int passes = ceil_div(bits, min(kMostDigitBits, position_bits_));
    const int digit_bits = ceil_div(bits, passes);
    i64* const places = device_.call.host_array<i64>(tasks_ << digit_bits);
    for (int done = 0; done < bits; done += digit_bits) {
      sort_by_digit(position_bits_ + done, digit_bits, places);
    }
  }

  // `places` has room for each task's next place for each digit.
  void sort_by_digit(int shift, int bits, i64* places) {
    const i64 digits = i64{1} << bits;
    u64 *const from = words_, *const to = spare_;
    in_parts([=](i64 task, i64 first, i64 last) {
      i64* __restrict const counts = places + task * digits;
      memset(counts, 0, digits * sizeof(i64));
      for (i64 j = first; j < last; ++j) ++counts[from[j] >> shift & (digits - 1)];
    });
    const i64 entries = tasks_ * digits;
    for (i64 digit = 0, start = 0; digit < digits; ++digit) {
      for (i64 at = digit; at < entries; at += digits) {
        start += places[at];
        places[at] = start - places[at];
      }
    }
    in_parts([=](i64 task, i64 first, i64 last) {
      i64* __restrict const next = places + task * digits;
      u64* __restrict const sorted = to;
      const u64 mask = digits - 1;
      for (i64 j = first; j < last; ++j) sorted[next[from[j] >> shift & mask]++] = from[j];
    });
    words_ = to;
    spare_ = from;
  }

  // Leaves the positions in `order` and their keys in the scratch memory. Returns, for each task,
  // how many runs of one key start after its first position.
  i64* unpack(const Spread& spread, bool words_have_keys) const {
    i64* const runs = device_.call.host_array<i64>(tasks_ + 1);
    in_parts([&](i64 task, i64 first, i64 last) {
      const auto [least, shift, bits] = spread;
      const u64 *const words = words_, mask = position_mask();
      const i64* const keys = keys_;
      const int down = position_bits_;
      u64 *const sorted = scratch_, *const order = groups_.order.as<u64>();
      i64 changes = 0;
      u64 before = 0;
      for (i64 j = first; j < last; ++j) {
        const u64 word = words[j];
        const u64 key = words_have_keys ? (word >> down << shift) + least : keys[word & mask];
        order[j] = word & mask;
        sorted[j] = key;
        changes += (j > first) & (key != before);
        before = key;
      }
      runs[task] = changes;
    });
    return runs;
  }

  void find_runs(i64* runs) const {
    const u64* const sorted = scratch_;
    const auto starts_a_run = [sorted](i64 j) { return j == 0 || sorted[j] != sorted[j - 1]; };
    Failure none;
    i64 count = 0;
    for (Task task{0, tasks_, none}; task.index < tasks_; ++task.index) {
      const i64 first = task.first(size_);
      const i64 own = runs[task.index] + (first < task.last(size_) && starts_a_run(first));
      runs[task.index] = count;
      count += own;
    }
    runs[tasks_] = *groups_.count.as<i64>() = count;

    i64 *const values = groups_.values.as<i64>(), *const starts = groups_.starts.as<i64>();
    device_.run(tasks_, [=, size = size_](const Task& task) {
      // Backwards, a run's last store is the right one, so there is no branch to mispredict.
      const i64 first_run = runs[task.index], rest = count + task.last(size - count);
      for (i64 run = runs[task.index + 1] - 1, j = task.last(size) - 1; run >= first_run; --j) {
        values[run] = sorted[j];
        starts[run] = j;
        run -= starts_a_run(j);
      }
      for (i64 run = count + task.first(size - count); run < rest; ++run) {
        values[run] = 0;
        starts[run] = size;
      }
    });
  }

  Device& device_;
  const Distinct& groups_;
  const i64 size_, tasks_;
  const int position_bits_;
  const i64* keys_;
  u64 *const scratch_, *words_, *spare_;
};

}  // namespace

void distinct(Device& device, const Distinct& groups) {
  const i64 size = groups.keys.numel();
  *groups.count.as<i64>() = 0;
  groups.starts.as<i64>()[size] = size;
  if (size) Grouping(device, groups).run();
}

}  // namespace jf
