#include "cpu/multi_copy.h"

#include "cpu/ragged.h"
#include "cpu/sums.h"

namespace jf {
namespace {

constexpr i64 kLookAhead = 16;       // runs

struct Layout {
  Runs runs;
  const Side *packed, *loose;
  i64 packed_count, loose_count;
  i64 bands, row_bytes;

  Layout(Call& call, const Runs& all, TensorList packed_list, TensorList loose_list, Bands shape)
      : runs(all),
        packed(sides_of(call, packed_list, all.axis)),
        loose(sides_of(call, loose_list, all.axis)),
        packed_count(packed_list.size),
        loose_count(loose_list.size),
        bands(shape.count),
        row_bytes(shape.row_bytes) {}

  i64 runs_each() const { return runs.count / max<i64>(packed_count, 1); }
  i64 filled(i64 item) const {
    return runs.starts[(item + 1) * runs_each()] - runs.starts[item * runs_each()];
  }
  char* row(const Side& side, i64 band, i64 at) const {
    return side.data + (band * side.rows + at) * row_bytes;
  }
};

// Copies the short runs from `run` on that are neither repeated nor cut, and lie in one source, as
// far as `last`. Each takes one block, so no branch depends on its length. Returns where it stopped.
template <int kBlock>
JF_INLINE i64 copy_short_runs(const Runs runs, i64 run, i64 last, i64 row_bytes, char* to,
                              const char* from, Limits limits) {
  const i64 to_room = limits.to - to - kBlock, from_room = limits.from - from - kBlock;
  for (i64 at = 0; run < last; ++run) {
    const i64 room = runs.room(run), start = runs.froms[run] * row_bytes;
    if (room * row_bytes > kBlock || at > to_room || start > from_room) break;
    if (runs.lengths && runs.lengths[run] < room) break;
    const char* const next = from + runs.froms[run + kLookAhead] * row_bytes;
    __builtin_prefetch(next);
    __builtin_prefetch(next + kBlock - 1);
    copy_block<kBlock>(to + at, from + start);
    at += room * row_bytes;
  }
  return run;
}

// With one band, the tasks share the packed rows. A cut may be inside a run.
template <int kBlock>
JF_INLINE void pack_between(const Layout layout, Cut begin, Cut end) {
  const Runs runs = layout.runs;
  const i64 each = layout.runs_each(), row_bytes = layout.row_bytes;
  for (i64 run = begin.segment, row = begin.element; row < end.element;) {
    const i64 item = run / each, base = runs.starts[item * each];
    const i64 last = min(runs.starts[(item + 1) * each], end.element);
    char* to = layout.row(layout.packed[item], 0, row - base);
    const char* const limit = to + (last - row) * row_bytes;
    for (; row < last; ++run) {
      const i64 ahead = min(run + kLookAhead / 4, runs.count - 1);
      const char* const next = layout.row(layout.loose[runs.item(ahead)], 0, runs.froms[ahead]);
      for (int line = 0; line < 4; ++line) {
        __builtin_prefetch(next + min<i64>(64 * line, runs.length(ahead) * row_bytes));
      }
      const Side& source = layout.loose[runs.item(run)];
      const i64 stop = min(runs.starts[run + 1], last), bytes = (stop - row) * row_bytes;
      write_run<kBlock>(to, layout.row(source, 0, runs.froms[run]), runs.length(run) * row_bytes,
                        (row - runs.starts[run]) * row_bytes, bytes,
                        {limit, layout.row(source, 1, 0)});
      to += bytes;
      row = stop;
      if (runs.items || bytes > kBlock || row == last) continue;
      run = copy_short_runs<kBlock>(runs, run + 1, runs.count - kLookAhead, row_bytes, to,
                                    source.data, {limit, layout.row(source, 1, 0)});
      to += (runs.starts[run] - row) * row_bytes;
      row = runs.starts[run--];
    }
    run = (item + 1) * each;
  }
}

void pack_rows(Device& device, const Layout& layout) {
  const Runs& runs = layout.runs;
  const RaggedWork work{
      {runs.starts, runs.count, runs.starts[runs.count]}, layout.row_bytes, kCopyCost};
  const i64 tails = layout.packed[layout.packed_count].first - work.ragged.elements;
  device.run(device.tasks_for(work.cost() + tails * layout.row_bytes), [&](const Task& task) {
    for (i64 item = 0; tails && item < layout.packed_count; ++item) {
      const i64 filled = layout.filled(item), rest = layout.packed[item].rows - filled;
      memset(layout.row(layout.packed[item], 0, filled + task.first(rest)), 0,
             (task.last(rest) - task.first(rest)) * layout.row_bytes);
    }
    if (work.ragged.elements == 0) return;
    const Cut begin = work.cut(task.index, task.count), end = work.cut(task.index + 1, task.count);
    with_isa([&](auto isa) { pack_between<decltype(isa)::kBytes>(layout, begin, end); });
  });
}

// A run in the first band, or the zeros after a tensor's runs. Sizes are in bytes.
struct Piece {
  char *packed, *loose;
  i64 packed_stride, loose_stride, room, period;
  const char* loose_end;
  i64 loose_offset;  // in a band of all loose tensors
  i64 packed_item;
};

// Those that have any rows. They are found once, for all bands.
Span<Piece> pieces_of(Call& call, const Layout& layout) {
  const Runs& runs = layout.runs;
  const i64 each = layout.runs_each(), row_bytes = layout.row_bytes;
  Piece* const pieces = call.host_array<Piece>(runs.count + layout.packed_count);
  i64 count = 0;
  for (i64 item = 0; item < layout.packed_count; ++item) {
    const Side& packed = layout.packed[item];
    if (packed.rows == 0) continue;
    i64 row = 0;
    const auto note = [&](const Side& loose, i64 from, i64 room, i64 length) {
      if (room == 0) return;
      pieces[count++] = {layout.row(packed, 0, row),
                         loose.rows ? layout.row(loose, 0, from) : nullptr,
                         packed.rows * row_bytes,
                         loose.rows * row_bytes,
                         room * row_bytes,
                         loose.rows ? length * row_bytes : 0,
                         layout.row(loose, layout.bands, 0),
                         (loose.first + from) * row_bytes,
                         item};
      row += room;
    };
    for (i64 run = item * each; run < (item + 1) * each; ++run) {
      note(layout.loose[runs.item(run)], runs.froms[run], runs.room(run), runs.length(run));
    }
    note(packed, 0, packed.rows - row, 0);
  }
  return {pieces, count, true};
}

i64 cost_of_bands(const Layout& layout, Span<Piece> pieces) {
  const i64 rows = layout.packed[layout.packed_count].first;
  return saturating_mul(layout.bands, rows * layout.row_bytes + pieces.size * kCopyCost / 4);
}

void pack_bands(Device& device, const Layout& layout) {
  const Span<Piece> pieces = pieces_of(device.call, layout);
  device.run(device.tasks_for(cost_of_bands(layout, pieces)), [&](const Task& task) {
    with_isa([=, first = task.first(layout.bands), last = task.last(layout.bands)](auto isa) {
      for (i64 band = first; band < last; ++band) {
        for (i64 index = 0; index < pieces.size; ++index) {
          const Piece& piece = pieces[index];
          write_run<decltype(isa)::kBytes>(
              piece.packed + band * piece.packed_stride, piece.loose + band * piece.loose_stride,
              piece.period, 0, piece.room,
              {layout.row(layout.packed[piece.packed_item], last, 0), piece.loose_end});
        }
      }
    });
  });
}

// The adjoint. Sums have the order of the runs, so their bits do not depend on the tasks.

// Sums of one band, or of a task's rows. Those of 16-bit floats are held apart, as floats.
template <class T>
struct Sums {
  using Sum = Accumulator<T>;
  static constexpr bool kApart = sizeof(T) != sizeof(Sum);

  float* scratch;

  // `offset` counts the bytes of loose rows from the first that the scratch stands for.
  Sum* at(char* loose, i64 offset) const {
    return kApart ? reinterpret_cast<Sum*>(scratch + offset / 2) : reinterpret_cast<Sum*>(loose);
  }

  void clear(Sum* sums, i64 bytes) const { memset(sums, 0, bytes / sizeof(T) * sizeof(Sum)); }

  // Bytes [first, last) of a period, from each of its repetitions in `room` packed bytes. Each
  // addition is followed by `added(values)`.
  template <class Target, class Added>
  void add(Target isa, Sum* sums, const char* packed, i64 first, i64 last, i64 period, i64 room,
           Added added) const {
    for (; first < room; first += period, last += period) {
      const T* const terms = reinterpret_cast<const T*>(packed + first);
      const i64 count = u64(min(last, room) - first) / sizeof(T);
      add_terms(isa, sums, terms, count);
      added(count);
    }
  }

  template <class Target>
  void store(Target isa, char* loose, const Sum* sums, i64 bytes) const {
    if constexpr (kApart) store_narrowed(isa, reinterpret_cast<T*>(loose), sums, bytes / 2);
  }
};

// Calls `use(item, first, last)` with each loose tensor's part of rows [begin, end) of them all.
template <class Use>
JF_INLINE void for_own_rows(const Layout& layout, i64 begin, i64 end, Use use) {
  for (i64 item = 0; item < layout.loose_count; ++item) {
    const Side& side = layout.loose[item];
    const i64 first = max<i64>(begin - side.first, 0), last = min(end - side.first, side.rows);
    if (first < last) use(item, first, last);
  }
}

// Calls `use(run, packed, first, last)` with each run's part of those rows, in its loose tensor.
template <class Use>
JF_INLINE void for_own_runs(const Layout layout, i64 begin, i64 end, Use use) {
  const Runs runs = layout.runs;
  const i64 each = layout.runs_each();
  for (i64 item = 0; item < layout.packed_count; ++item) {
    if (layout.packed[item].rows == 0) continue;
    const i64 base = runs.starts[item * each];
    for (i64 run = item * each; run < (item + 1) * each; ++run) {
      const Side& side = layout.loose[runs.item(run)];
      const i64 first = max(begin - side.first, runs.froms[run]);
      const i64 last = min(min(end - side.first, side.rows), runs.froms[run] + runs.length(run));
      if (first >= last) continue;
      use(run, layout.row(layout.packed[item], 0, runs.starts[run] - base), first, last);
    }
  }
}

// Whether each loose row is taken at most once, and those of one tensor in order.
bool takes_in_order(Call& call, const Layout& layout) {
  const Runs& runs = layout.runs;
  i64* const ends = call.host_array<i64>(layout.loose_count);
  memset(ends, 0, layout.loose_count * sizeof(i64));
  for (i64 run = 0; run < runs.count; ++run) {
    const i64 length = runs.length(run);
    if (length == 0) continue;
    if (runs.froms[run] < ends[runs.item(run)] || length < runs.room(run)) return false;
    ends[runs.item(run)] = runs.froms[run] + length;
  }
  return true;
}

// No loose row is taken more often.
i64 most_repetitions(Call& call, const Layout& layout) {
  const Runs& runs = layout.runs;
  const i64 rows = layout.loose[layout.loose_count].first;
  i64* const changes = call.host_array<i64>(rows + 1);
  memset(changes, 0, (rows + 1) * sizeof(i64));
  for (i64 run = 0; run < runs.count; ++run) {
    const Side& side = layout.loose[runs.item(run)];
    const i64 length = runs.length(run), room = runs.room(run);
    if (length == 0 || side.rows == 0) continue;
    const i64 times = room <= length ? 1 : ceil_div(room, length);
    changes[side.first + min(runs.froms[run], side.rows)] += times;
    changes[side.first + min(runs.froms[run] + length, side.rows)] -= times;
  }
  i64 most = 0;
  for (i64 row = 0, times = 0; row < rows; ++row) most = max(most, times += changes[row]);
  return most;
}

// Nothing is summed then. `written` has an entry for each loose tensor.
void copy_back(const Layout& layout, i64 begin, i64 end, i64* written) {
  const i64 row_bytes = layout.row_bytes;
  const auto skip_to = [&](i64 item, i64 row) {
    const i64 bytes = (row - written[item]) * row_bytes;
    if (bytes) memset(layout.row(layout.loose[item], 0, written[item]), 0, bytes);
  };
  for_own_rows(layout, begin, end, [&](i64 item, i64 first, i64) { written[item] = first; });
  for_own_runs(layout, begin, end, [&](i64 run, const char* packed, i64 first, i64 last) {
    const i64 item = layout.runs.item(run);
    skip_to(item, first);
    memcpy(layout.row(layout.loose[item], 0, first),
           packed + (first - layout.runs.froms[run]) * row_bytes, (last - first) * row_bytes);
    written[item] = last;
  });
  for_own_rows(layout, begin, end, [&](i64 item, i64, i64 last) { skip_to(item, last); });
}

template <class T, class Target>
JF_INLINE void sum_rows(Target isa, const Layout layout, Sums<T> sums, i64 repetitions, i64 begin,
                        i64 end) {
  const i64 row_bytes = layout.row_bytes, width = row_bytes / sizeof(T);
  const Divider by_width(width);
  HotSums hot = hot_sums_for<T>(end - begin, repetitions);
  const auto sums_at = [&](i64 item, i64 row) {
    const Side& side = layout.loose[item];
    return sums.at(layout.row(side, 0, row), (side.first + row) * row_bytes);
  };
  for_own_rows(layout, begin, end, [&](i64 item, i64 first, i64 last) {
    sums.clear(sums_at(item, first), (last - first) * row_bytes);
  });
  for_own_runs(layout, begin, end, [&](i64 run, const char* packed, i64 first, i64 last) {
    const Runs& runs = layout.runs;
    auto* const own = sums_at(runs.item(run), first);
    const i64 row = layout.loose[runs.item(run)].first + first - begin;
    sums.add(isa, own, packed, (first - runs.froms[run]) * row_bytes,
             (last - runs.froms[run]) * row_bytes, runs.length(run) * row_bytes,
             runs.room(run) * row_bytes,
             [&](i64 values) { hot.note(row, by_width.div(values), own, width); });
  });
  hot.finish();
  for_own_rows(layout, begin, end, [&](i64 item, i64 first, i64 last) {
    sums.store(isa, layout.row(layout.loose[item], 0, first), sums_at(item, first),
               (last - first) * row_bytes);
  });
}

template <class T, class Target>
JF_INLINE void sum_band(Target isa, const Layout& layout, Span<Piece> pieces, Sums<T> sums,
                        i64 repetitions, i64 band) {
  const i64 row_bytes = layout.row_bytes;
  HotSums hot =
      hot_sums_for<T>(layout.loose[layout.loose_count].first * row_bytes / sizeof(T), repetitions);
  const auto sums_of = [&](const Side& side) {
    return sums.at(layout.row(side, band, 0), side.first * row_bytes);
  };
  for_own_rows(layout, 0, INT64_MAX, [&](i64 item, i64, i64 rows) {
    sums.clear(sums_of(layout.loose[item]), rows * row_bytes);
  });
  const auto add_pieces = [&](auto counted) {
    for (i64 index = 0; index < pieces.size; ++index) {
      const Piece& piece = pieces[index];
      if (piece.period == 0) continue;
      auto* const own = sums.at(piece.loose + band * piece.loose_stride, piece.loose_offset);
      sums.add(isa, own, piece.packed + band * piece.packed_stride, 0, piece.period, piece.period,
               piece.room, [&](i64 values) {
                 if (counted) hot.note(piece.loose_offset / sizeof(T), values, own, 1);
               });
    }
  };
  // Pieces can be so short that even asking whether to count them costs a tenth of the time.
  repetitions > HotSums::kPeriod ? add_pieces(std::true_type{}) : add_pieces(std::false_type{});
  hot.finish();
  for_own_rows(layout, 0, INT64_MAX, [&](i64 item, i64, i64 rows) {
    const Side& side = layout.loose[item];
    sums.store(isa, layout.row(side, band, 0), sums_of(side), rows * row_bytes);
  });
}

template <class Write>
JF_INLINE void for_equal_runs(const Move& move, const EqualRuns runs, Write write) {
  char* const target = move.target.data + runs.written;
  const char* const source = move.source.data;
  const i64 row_bytes = move.source.row_bytes();
  for (i64 k = 0; k < runs.count; ++k) {
    write(target + runs.starts[k], source + runs.sources[k] * row_bytes);
  }
}

// In the widest blocks that fit, of which the last may overlap the one before.
template <int kBlock>
JF_INLINE void copy_in_blocks(const Move& move, const EqualRuns& runs) {
  const i64 last = runs.bytes - kBlock;
  if constexpr (kBlock > 1) {
    if (last < 0) return copy_in_blocks<kBlock / 2>(move, runs);
  }
  if (last <= kBlock) {
    return for_equal_runs(move, runs, [=](char* to, const char* from) {
      copy_block<kBlock>(to, from);
      copy_block<kBlock>(to + last, from + last);
    });
  }
  for_equal_runs(move, runs, [=](char* to, const char* from) {
    i64 at = 0;
    for (; at + kBlock < last; at += 2 * kBlock) {
      copy_block<kBlock>(to + at, from + at);
      copy_block<kBlock>(to + at + kBlock, from + at + kBlock);
    }
    copy_block<kBlock>(to + last - kBlock, from + last - kBlock);
    copy_block<kBlock>(to + last, from + last);
  });
}

// The same for runs that repeat one word. The blocks in between cross no line.
template <int kBlock, class Word>
JF_INLINE void fill_in_blocks(const Move& move, const EqualRuns& runs) {
  typedef Word Block __attribute__((vector_size(kBlock)));
  const i64 last = runs.bytes - kBlock;
  if constexpr (kBlock > sizeof(Word)) {
    if (last < 0) return fill_in_blocks<kBlock / 2, Word>(move, runs);
  }
  for_equal_runs(move, runs, [=](char* to, const char* from) {
    Word word;
    memcpy(&word, from, sizeof(word));
    const auto put = [block = Block{} + word](char* at) { memcpy(at, &block, kBlock); };
    put(to);
    char* next = to + kBlock - uintptr_t(to) % kBlock / sizeof(Word) * sizeof(Word);
    for (i64 left = last / (2 * kBlock); left > 0; --left, next += 2 * kBlock) {
      put(next), put(next + kBlock);
    }
    put(to + max<i64>(last - 2 * kBlock, 0)), put(to + max<i64>(last - kBlock, 0)), put(to + last);
  });
}

}  // namespace

void pack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose) {
  const Layout layout(device.call, runs, packed, loose, Bands(packed, runs.axis));
  if (layout.bands == 1) pack_rows(device, layout);
  if (layout.bands > 1) pack_bands(device, layout);
}

void unpack_runs(Device& device, const Runs& runs, TensorList packed, TensorList loose) {
  Call& call = device.call;
  const Bands shape(loose, runs.axis);
  if (shape.count == 0) return;
  const Layout layout(call, runs, packed, loose, shape);
  const bool banded = layout.bands > 1;
  const Span<Piece> pieces = banded ? pieces_of(call, layout) : Span<Piece>{};
  const i64 rows = layout.loose[loose.size].first, bytes = rows * layout.row_bytes;
  const i64 cost = saturating_add(cost_of_bands(layout, pieces), bytes * layout.bands);
  const i64 tasks = device.tasks_for(cost);
  if (!banded && takes_in_order(call, layout)) {
    const i64 stride = loose.size + 8;  // keeps the tasks off each other's cache lines
    i64* const written = call.host_array<i64>(tasks * stride);
    return device.run(tasks, [&](const Task& task) {
      copy_back(layout, task.first(rows), task.last(rows), written + task.index * stride);
    });
  }
  const i64 repetitions = most_repetitions(call, layout);
  dispatch(among_reals(real_part(shape.dtype)), [&](auto real) {
    using T = decltype(real);
    const i64 held = Sums<T>::kApart ? bytes / 2 : 0;
    float* const scratch = call.host_array<float>(banded ? tasks * held : held);
    device.run(tasks, [&](const Task& task) {
      with_isa([&](auto isa) {
        const i64 count = banded ? layout.bands : rows;
        const i64 first = task.first(count), last = task.last(count);
        if (!banded) return sum_rows(isa, layout, Sums<T>{scratch}, repetitions, first, last);
        for (i64 band = first; band < last; ++band) {
          sum_band(isa, layout, pieces, Sums<T>{scratch + task.index * held}, repetitions, band);
        }
      });
    });
  });
}

void copy_equal_runs(const Move& move, const EqualRuns& runs) {
  const i64 bytes = runs.bytes, period = runs.period;
  if (bytes == 0) return;
  with_isa([&](auto isa) {
    constexpr int kBlock = decltype(isa)::kBytes;
    if (period >= bytes && bytes <= kLongCopy) return copy_in_blocks<kBlock>(move, runs);
    if (period == 4 && bytes % 4 == 0) return fill_in_blocks<kBlock, uint32_t>(move, runs);
    if (period == 8 && bytes % 8 == 0) return fill_in_blocks<kBlock, u64>(move, runs);
    const char* const source_end = move.source.data + move.source.rows * move.source.row_bytes();
    for_equal_runs(move, runs, [=](char* to, const char* from) {
      write_run<kBlock>(to, from, period, 0, bytes, {to + bytes, source_end});
    });
  });
}

}  // namespace jf
