// In both directions it is the written tensors that are shared out, so the lengths of the runs have
// no bearing on the balance. The grid's second dimension shares the bands.
#include "cuda/multi_copy.cuh"

#include "cuda/sums.cuh"

namespace jf {
namespace {

constexpr int kInFlight = 2;  // loads that a thread issues before its first store; more would spill

struct RunsJob {
  Runs runs;
  const Side *packed, *loose;
  i64 runs_each, bands;
  i64 row_words;  // a word is what a lane copies or sums
  Tiles tiles;
};

// Follows a lane through one packed tensor. Run number `runs_each` is the zeros after the last.
template <class Word>
class Cursor {
 public:
  // Where a packed word of the first band comes from, and how many more follow it there.
  struct Origin {
    const Word* word;  // null for zeros
    i64 stride, left;
  };

  JF_DEVICE Cursor(const RunsJob& job, i64 item, i64 warp_start)
      : job_(job), first_run_(item * job.runs_each), base_(job.runs.starts[first_run_]) {
    enter(warp_search(*this, job.runs_each, warp_start));
  }

  // The word at which a run starts.
  JF_DEVICE i64 operator[](i64 run) const {
    return (job_.runs.starts[first_run_ + run] - base_) * job_.row_words;
  }

  // The words that are asked for never fall.
  JF_DEVICE Origin origin(i64 word) {
    if (word >= end_) enter(gallop(*this, run_ + 1, job_.runs_each, word));
    if (period_ == 0) return {nullptr, 0, end_ - word};
    const i64 done = word - start_, phase = done < period_ ? done : done % period_;
    return {from_ + phase, stride_, min(period_ - phase, end_ - word)};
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

// An item is 16 bytes of a packed tensor, which move at once if they lie within one run.
template <class Word>
JF_DEVICE void pack_items(const RunsJob& job, i64 item, i64 first, i64 last) {
  constexpr int kWords = 16 / sizeof(Word);
  Word* const target = reinterpret_cast<Word*>(job.packed[item].data);
  const i64 words = job.packed[item].rows * job.row_words;
  Cursor<Word> cursor(job, item, first * kWords);
  for (first += lane_index(); first < last; first += kWarp * kInFlight) {
    typename Cursor<Word>::Origin origins[kInFlight] = {};
    bool whole[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const i64 word = (first + k * kWarp) * kWords, stop = min(word + kWords, words);
      if (word >= words) continue;
      origins[k] = cursor.origin(word);
      whole[k] = min(origins[k].left, stop - word) == kWords;
#pragma unroll 1
      for (i64 at = word; !whole[k] && at < stop; ++at) {
        const auto origin = cursor.origin(at);
        for (i64 band = blockIdx.y; band < job.bands; band += gridDim.y) {
          target[band * words + at] = origin.word ? origin.word[band * origin.stride] : Word{};
        }
      }
    }
    for (i64 band = blockIdx.y; band < job.bands; band += gridDim.y) {
      Pack<Word, kWords> packs[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (!whole[k] || !origins[k].word) continue;
        const Word* const from = origins[k].word + band * origins[k].stride;
        if (uintptr_t(from) % 16 == 0) {
          packs[k].load(from);
        } else {
#pragma unroll
          for (int at = 0; at < kWords; ++at) packs[k].items[at] = from[at];
        }
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (!whole[k]) continue;
        Word* const to = target + band * words + (first + k * kWarp) * kWords;
        if (uintptr_t(to) % 16 == 0) {
          packs[k].store(to);
        } else {
#pragma unroll
          for (int at = 0; at < kWords; ++at) to[at] = packs[k].items[at];
        }
      }
    }
  }
}

template <class Word>
JF_KERNEL pack_runs_kernel(Faults faults, const __grid_constant__ RunsJob job) {
  if (faults.earlier()) return;
  job.tiles.for_runs(
      [&](i64 item, i64 first, i64 last) { pack_items<Word>(job, item, first, last); });
}

// The adjoint sorts the events at which runs open and close, by their place among all loose rows.
// Counting both kinds up to a row tells how many runs have it, and the nearest openings are those.
struct Events {
  Picks picks;        // twice the place, plus 1 for an opening; and the run
  const i64* opened;  // before each event
  i64 count;

  // Where the first `passed` events are all behind.
  JF_DEVICE i64 operator[](i64 passed) const { return passed ? picks.units[passed - 1] >> 1 : 0; }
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

template <class T>
JF_KERNEL unpack_runs_kernel(Faults faults, const __grid_constant__ RunsJob job, Events events,
                             Divider row_words, Divider runs_each) {
  if (faults.earlier()) return;
  const Runs& runs = job.runs;
  job.tiles.for_runs([&](i64 item, i64 first, i64 last) {
    const Side loose = job.loose[item];
    const i64 words = loose.rows * job.row_words;
    i64 passed = warp_search(events, events.count, loose.first + row_words.div(first));
    for (i64 word = first + lane_index(); word < min(last, words); word += kWarp) {
      const i64 row = row_words.div(word), column = word - row * job.row_words;
      passed = gallop(events, passed, events.count, loose.first + row);
      const i64 open = 2 * events.opened[passed] - passed;
      for (i64 band = blockIdx.y; band < job.bands; band += gridDim.y) {
        double sum = 0;  // a row may be repeated a million times
        for (i64 event = passed - 1, left = open; left; --event) {
          if (!(events.picks.units[event] & 1)) continue;
          const i64 run = events.picks.numbers[event], length = runs.length(run);
          const i64 phase = loose.first + row - events[event + 1];
          if (phase >= length) continue;
          --left;
          const i64 owner = runs_each.div(run), room = runs.room(run);
          const Side packed = job.packed[owner];
          const i64 start = runs.starts[run] - runs.starts[owner * job.runs_each];
          const T* const terms = reinterpret_cast<const T*>(packed.data) +
                                 (band * packed.rows + start) * job.row_words + column;
          for (i64 at = phase; at < room; at += length) sum += terms[at * job.row_words];
        }
        reinterpret_cast<T*>(loose.data)[band * words + word] = T(sum);
      }
    }
  });
}

// `item_bytes` is how much of a written tensor a lane takes at once.
RunsJob plan(Device& device, const Runs& runs, TensorList packed, TensorList loose, bool packs,
             const Bands& shape, int word_bytes, int item_bytes) {
  const Side* const packed_sides = sides_of(device.call, packed, runs.axis);
  const Side* const loose_sides = sides_of(device.call, loose, runs.axis);
  const Side* const written = packs ? packed_sides : loose_sides;
  const auto items_of = [&](i64 item) {
    return ceil_div(written[item].rows * shape.row_bytes, item_bytes);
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
  const RunsJob job = plan(device, runs, packed, loose, true, shape, word, 16);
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
  const RunsJob job = plan(device, runs, packed, loose, false, shape, word, word);
  const i64 rows = sides_of(device.call, loose, runs.axis)[loose.size].first;
  Events events{{}, nullptr, 2 * runs.count};
  events.picks = {device.scratch<u64>(events.count), device.scratch<u64>(events.count)};
  if (runs.count) {
    device.launch(Checks::No, list_events_kernel, device.blocks_for(runs.count), job, events.picks,
                  rows);
  }
  events.picks = sort_picks(device, events.picks, events.count, bit_width(rows) + 1);
  events.opened = prefix_sums(device, IsOpening{events.picks.units}, events.count);
  dispatch(among_reals(real), [&](auto zero) {
    device.launch(Checks::No, unpack_runs_kernel<decltype(zero)>, grid_of(device, job), job, events,
                  Divider(job.row_words), Divider(job.runs_each));
  });
}

}  // namespace jf
