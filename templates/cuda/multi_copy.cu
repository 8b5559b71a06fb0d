// In both directions it is the written tensors that are shared out, so the lengths of the runs have
// no bearing on the balance. The grid's second dimension shares the bands.
#include "cuda/multi_copy.cuh"

#include "cuda/sums.cuh"

namespace jf {
namespace {

struct RunsJob {
  Runs runs;
  const Side *packed, *loose;
  i64 runs_each, bands;
  i64 row_words;  // a word is what a lane copies or sums
  Tiles tiles;
};

// Where a written word of the first band is copied from, and how many words from there on are.
template <class Word>
struct Origin {
  const Word* word;  // null for zeros
  i64 stride, left;
};

// Follows a lane through one packed tensor. Run number `runs_each` is the zeros after the last.
template <class Word>
class PackedCursor {
 public:
  JF_DEVICE PackedCursor(const RunsJob& job, i64 item, i64 warp_start)
      : job_(job), first_run_(item * job.runs_each), base_(job.runs.starts[first_run_]) {
    enter(warp_search(*this, job.runs_each, warp_start));
  }

  // The word at which a run starts.
  JF_DEVICE i64 operator[](i64 run) const {
    return (job_.runs.starts[first_run_ + run] - base_) * job_.row_words;
  }

  // The words that are asked for never fall.
  JF_DEVICE Origin<Word> origin(i64 word) {
    if (word >= end_) enter(gallop(*this, run_ + 1, job_.runs_each, word));
    if (period_ == 0) return {nullptr, 0, end_ - word};
    const i64 done = word - start_, phase = done < period_ ? done : done % period_;
    return {from_ + phase, stride_, min(period_ - phase, end_ - word)};
  }

  // Writes some words that do not come from one place.
  JF_DEVICE void fill(Word* target, i64 words, i64 word, i64 stop) {
#pragma unroll 1
    for (; word < stop; ++word) {
      const Origin<Word> from = origin(word);
      for (i64 band = blockIdx.y; band < job_.bands; band += gridDim.y) {
        target[band * words + word] = from.word ? from.word[band * from.stride] : Word{};
      }
    }
  }

 private:
  JF_DEVICE void enter(i64 run) {
    run_ = run;
    end_ = INT64_MAX;
    period_ = 0;
    if (run == job_.runs_each) return;
    start_ = (*this)[run];
    end_ = (*this)[run + 1];
    run += first_run_;
    const Side source = job_.loose[job_.runs.item(run)];
    from_ = reinterpret_cast<const Word*>(source.data) + job_.runs.froms[run] * job_.row_words;
    stride_ = source.rows * job_.row_words;
    period_ = job_.runs.length(run) * job_.row_words;
  }

  const RunsJob& job_;
  const i64 first_run_, base_;
  i64 run_, start_ = 0, end_, stride_ = 0, period_;
  const Word* from_ = nullptr;
};

template <class Word>
constexpr int kWordsOf = 16 / sizeof(Word);

template <class Word>
JF_DEVICE void load_item(Pack<Word, kWordsOf<Word>>& pack, const Word* from) {
  if (uintptr_t(from) % 16 == 0) return pack.load(from);
#pragma unroll
  for (int at = 0; at < kWordsOf<Word>; ++at) pack.items[at] = from[at];
}

template <class Word>
JF_DEVICE void store_item(const Pack<Word, kWordsOf<Word>>& pack, Word* to) {
  if (uintptr_t(to) % 16 == 0) return platform::store_vector(to, bit_cast<uint4>(pack));
#pragma unroll
  for (int at = 0; at < kWordsOf<Word>; ++at) to[at] = pack.items[at];
}

// An item is 16 bytes of a written tensor, which move at once if they come from one place. A thread
// issues kInFlight loads before its first store: as many as its registers allow.
template <class Word, int kInFlight, class Cursor>
JF_DEVICE void write_items(const RunsJob& job, const Side& side, Cursor& cursor, i64 first,
                           i64 last) {
  constexpr int kWords = kWordsOf<Word>;
  Word* const target = reinterpret_cast<Word*>(side.data);
  const i64 words = side.rows * job.row_words;
  for (first += lane_index(); first < last; first += kWarp * kInFlight) {
    Origin<Word> origins[kInFlight] = {};
    bool whole[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const i64 word = (first + k * kWarp) * kWords, stop = min(word + kWords, words);
      if (word >= words) continue;
      origins[k] = cursor.origin(word);
      whole[k] = min(origins[k].left, stop - word) == kWords;
      if (!whole[k]) cursor.fill(target, words, word, stop);
    }
    for (i64 band = blockIdx.y; band < job.bands; band += gridDim.y) {
      Pack<Word, kWords> packs[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (whole[k] && origins[k].word)
          load_item(packs[k], origins[k].word + band * origins[k].stride);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (whole[k]) store_item(packs[k], target + band * words + (first + k * kWarp) * kWords);
      }
    }
  }
}

template <class Word>
JF_KERNEL pack_runs_kernel(Faults faults, const __grid_constant__ RunsJob job) {
  if (faults.earlier()) return;
  job.tiles.for_runs([&](i64 item, i64 first, i64 last) {
    PackedCursor<Word> cursor(job, item, first * kWordsOf<Word>);
    write_items<Word, 2>(job, job.packed[item], cursor, first, last);
  });
}

// The adjoint sorts the events at which runs open and close, by their place among all loose rows.
// Counting both kinds up to a row tells how many runs have it, and the nearest openings are those.
// The rows between two events are a stretch, and all lie in the same runs.

// What a run adds to its loose rows. The sizes count words.
struct Terms {
  const char* packed;
  i64 stride, room, period;
};

// A stretch that is a copy, or zeros.
struct alignas(16) Stretch {
  static constexpr i64 kSums = -1;  // in place of a stride, if it is neither

  const char* packed;
  i64 stride;
};

struct Events {
  Picks picks;        // twice the place, plus 1 for an opening; and the run
  const i64* opened;  // before each event
  i64 count;
  Terms* terms;        // for each opening
  Stretch* stretches;  // for each number of events that are behind

  // Where the first `passed` events are all behind.
  JF_DEVICE i64 operator[](i64 passed) const { return passed ? picks.units[passed - 1] >> 1 : 0; }
  JF_DEVICE i64 open_runs(i64 passed) const { return 2 * opened[passed] - passed; }
  JF_DEVICE bool opens(i64 event) const { return picks.units[event] & 1; }
};

struct IsOpening {
  const u64* units;
  JF_DEVICE i64 operator()(i64 event) const { return units[event] & 1; }
};

// A run with no rows, or in an absent tensor, comes after all rows. The sort runs even after a
// failure, so every entry is written.
JF_KERNEL list_events_kernel(Faults faults, RunsJob job, Picks picks, i64 rows) {
  const bool failed = faults.earlier();
  for (i64 run = thread_index(); run < job.runs.count; run += grid_threads()) {
    i64 place = rows, length = failed ? 0 : job.runs.length(run);
    if (length && job.loose[job.runs.item(run)].rows == 0) length = 0;
    if (job.packed[run / job.runs_each].rows == 0) length = 0;
    if (length) place = job.loose[job.runs.item(run)].first + job.runs.froms[run];
    picks.units[2 * run] = 2 * place + 1;
    picks.units[2 * run + 1] = 2 * (place + length);
    picks.numbers[2 * run] = picks.numbers[2 * run + 1] = run;
  }
}

JF_KERNEL resolve_runs_kernel(Faults faults, const __grid_constant__ RunsJob job, Events events,
                              Divider runs_each, int word_bytes) {
  if (faults.earlier()) return;
  const Runs& runs = job.runs;
  const auto terms_of = [&](i64 event) {
    const i64 run = events.picks.numbers[event], owner = runs_each.div(run);
    const Side packed = job.packed[owner];
    const i64 start = packed.rows ? runs.starts[run] - runs.starts[owner * job.runs_each] : 0;
    return Terms{packed.data + start * job.row_words * word_bytes, packed.rows * job.row_words,
                 runs.room(run) * job.row_words, runs.length(run) * job.row_words};
  };
  for (i64 passed = thread_index(); passed <= events.count; passed += grid_threads()) {
    if (passed < events.count && events.opens(passed)) events.terms[passed] = terms_of(passed);
    const i64 open = events.open_runs(passed);
    Stretch stretch{nullptr, open ? Stretch::kSums : 0};
    if (open == 1 && events[passed] < events[passed + 1]) {
      for (i64 event = passed - 1;; --event) {
        if (!events.opens(event)) continue;
        const Terms terms = terms_of(event);
        const i64 phase = (events[passed] - events[event + 1]) * job.row_words;
        if (phase >= terms.period) continue;
        if (terms.room == terms.period) stretch = {terms.packed + phase * word_bytes, terms.stride};
        break;
      }
    }
    events.stretches[passed] = stretch;
  }
}

// Follows a lane through one loose tensor. Its places count the words of all loose tensors.
template <class T>
class LooseCursor {
 public:
  JF_DEVICE LooseCursor(const RunsJob& job, const Events& events, const Divider& row_words,
                        i64 item, i64 warp_start)
      : job_(job),
        events_(events),
        row_words_(row_words),
        base_(job.loose[item].first * job.row_words) {
    enter(warp_search(events, events.count, row_words.div(base_ + warp_start)));
  }

  // The words that are asked for never fall.
  JF_DEVICE Origin<T> origin(i64 word) {
    const i64 place = reach(word);
    if (stretch_.stride == Stretch::kSums) return {nullptr, 0, 0};
    const T* const from = reinterpret_cast<const T*>(stretch_.packed);
    return {from ? from + (place - start_) : nullptr, stretch_.stride, end_ - place};
  }

  // Writes some words of one item that are sums, or that lie in several stretches.
  JF_DEVICE void fill(T* target, i64 words, i64 word, i64 stop) {
#pragma unroll 1
    for (int count; word < stop; word += count) {
      const i64 place = reach(word);
      count = int(min(stop - word, end_ - place));
      for (i64 band = blockIdx.y; band < job_.bands; band += gridDim.y) {
        const Item sums = sums_at(place, count, band);
        T* const to = target + band * words + word;
        if (count == kWords) {
          store_item(sums, to);
          continue;
        }
#pragma unroll
        for (int k = 0; k < kWords; ++k) {
          if (k < count) to[k] = sums.items[k];
        }
      }
    }
  }

 private:
  static constexpr int kWords = kWordsOf<T>;
  using Item = Pack<T, kWords>;

  JF_DEVICE void enter(i64 passed) {
    passed_ = passed;
    start_ = events_[passed] * job_.row_words;
    end_ = passed < events_.count ? events_[passed + 1] * job_.row_words : INT64_MAX;
    stretch_ = events_.stretches[passed];
  }

  JF_DEVICE i64 reach(i64 word) {
    const i64 place = base_ + word;
    if (place >= end_) enter(gallop(events_, passed_ + 1, events_.count, row_words_.div(place)));
    return place;
  }

  // Of `count` words of the current stretch.
  JF_DEVICE Item sums_at(i64 place, int count, i64 band) const {
    double sums[kWords] = {};  // a row may be repeated a million times
    for (i64 event = passed_ - 1, left = events_.open_runs(passed_); left; --event) {
      if (!events_.opens(event)) continue;
      const Terms terms = events_.terms[event];
      const i64 phase = place - events_[event + 1] * job_.row_words;
      if (phase >= terms.period) continue;
      --left;
      const T* const from = reinterpret_cast<const T*>(terms.packed) + band * terms.stride;
#pragma unroll 1
      for (i64 at = phase; at < terms.room; at += terms.period) {
        const int given = int(min<i64>(count, terms.room - at));
        Item item{};
        if (given == kWords) load_item(item, from + at);
#pragma unroll
        for (int k = 0; k < kWords; ++k) {
          if (given < kWords && k < given) item.items[k] = from[at + k];
          sums[k] += item.items[k];
        }
      }
    }
    Item rounded;
#pragma unroll
    for (int k = 0; k < kWords; ++k) rounded.items[k] = T(sums[k]);
    return rounded;
  }

  const RunsJob& job_;
  const Events& events_;
  const Divider& row_words_;
  const i64 base_;
  i64 passed_, start_, end_;
  Stretch stretch_;
};

// Its sums need more registers than JF_KERNEL allows.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    unpack_runs_kernel(Faults faults, const __grid_constant__ RunsJob job,
                       const __grid_constant__ Events events,
                       const __grid_constant__ Divider row_words) {
  if (faults.earlier()) return;
  job.tiles.for_runs([&](i64 item, i64 first, i64 last) {
    LooseCursor<T> cursor(job, events, row_words, item, first * kWordsOf<T>);
    write_items<T, 4>(job, job.loose[item], cursor, first, last);
  });
}

RunsJob plan(Device& device, const Runs& runs, TensorList packed, TensorList loose, bool packs,
             const Bands& shape, int word_bytes) {
  const Side* const packed_sides = sides_of(device.call, packed, runs.axis);
  const Side* const loose_sides = sides_of(device.call, loose, runs.axis);
  const Side* const written = packs ? packed_sides : loose_sides;
  const auto items_of = [&](i64 item) {
    return ceil_div(written[item].rows * shape.row_bytes, 16);
  };
  return {runs,
          device.upload(packed_sides, packed.size + 1),
          device.upload(loose_sides, loose.size + 1),
          runs.count / max<i64>(packed.size, 1),
          shape.count,
          shape.row_bytes / word_bytes,
          cut_tiles(device, packs ? packed.size : loose.size, items_of)};
}

dim3 grid_of(Device& device, const RunsJob& job) {
  const int blocks = job.tiles.spread.blocks();
  const int all = device.blocks_for(saturating_mul(job.bands, i64(blocks) * kThreads));
  return dim3(blocks, max(all / blocks, 1));
}

}  // namespace

Ints wait_for_totals(Device& device, const Tensor& totals) {
  i64* const sizes = device.call.host_array<i64>(totals.rows);
  device.wait(totals, sizes);
  return {sizes, totals.rows, true};
}

void pack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose) {
  const Bands shape(packed, runs.axis);
  if (shape.count == 0) return;
  int word = word_bytes(shape.row_bytes);
  for (const TensorList& list : {packed, loose}) {
    for (i64 k = 0; k < list.size; ++k) word = word_bytes(word, uintptr_t(list[k].data));
  }
  const RunsJob job = plan(device, runs, packed, loose, true, shape, word);
  const auto kernel = word == 16  ? pack_runs_kernel<uint4>
                      : word == 8 ? pack_runs_kernel<uint64_t>
                      : word == 4 ? pack_runs_kernel<uint32_t>
                      : word == 2 ? pack_runs_kernel<uint16_t>
                                  : pack_runs_kernel<uint8_t>;
  device.launch(Checks::No, kernel, grid_of(device, job), job);
}

void unpack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose) {
  const Bands shape(loose, runs.axis);
  if (shape.count == 0) return;
  const DType real = real_part(shape.dtype);
  const int word = bytes_of(real);
  const RunsJob job = plan(device, runs, packed, loose, false, shape, word);
  const i64 rows = sides_of(device.call, loose, runs.axis)[loose.size].first;
  Events events{{}, nullptr, 2 * runs.count, nullptr, nullptr};
  events.picks = {device.scratch<u64>(events.count), device.scratch<u64>(events.count)};
  if (runs.count) {
    device.launch(Checks::No, list_events_kernel, device.blocks_for(runs.count), job, events.picks,
                  rows);
  }
  events.picks = sort_picks(device, events.picks, events.count, bit_width(rows) + 1);
  events.opened = prefix_sums(device, IsOpening{events.picks.units}, events.count);
  events.terms = device.scratch<Terms>(events.count);
  events.stretches = device.scratch<Stretch>(events.count + 1);
  device.launch(Checks::No, resolve_runs_kernel, device.blocks_for(events.count + 1), job, events,
                Divider(job.runs_each), word);
  dispatch(among_reals(real), [&](auto zero) {
    device.launch(Checks::No, unpack_runs_kernel<decltype(zero)>, grid_of(device, job), job, events,
                  Divider(job.row_words));
  });
}

}  // namespace jf
