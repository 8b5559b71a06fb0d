#include "cpu/segment_scatter_add.h"

#include "cpu/sums.h"

namespace jf {
namespace {

// In real values: where each segment of the target starts, and where each pick lies.
struct Layout {
  const Segment<i64>* segments;
  const i64 *starts, *source_starts;
  i64 picks, units, width;

  i64 unit(i64 pick) const { return segments[pick].from; }
  i64 target(i64 unit) const { return starts[unit] * width; }
  i64 size(i64 unit) const { return (starts[unit + 1] - starts[unit]) * width; }
  i64 source(i64 pick) const { return source_starts[pick] * width; }
};

// Calls `use(picks, count)` with the picks, a tile at a time, whose unit is in [first, last).
template <class Use>
JF_INLINE void for_own_picks(const Layout& layout, i64 first, i64 last, Use use) {
  for (i64 base = 0; base < layout.picks; base += kTile) {
    i64 own[kTile], count = 0;
    for (i64 pick = base, end = min(base + kTile, layout.picks); pick < end; ++pick) {
      own[count] = pick;
      count += below(layout.unit(pick) - first, last - first);
    }
    use(own, count);
  }
}

// float and double are summed in place.
template <class T>
JF_INLINE void sum_in_place(const Layout layout, T* target, const T* source, i64 first, i64 last) {
  memset(target + layout.target(first), 0,
         (layout.target(last) - layout.target(first)) * sizeof(T));
  HotSums hot = hot_sums_for<T>(last - first, layout.picks);
  for_own_picks(layout, first, last, [&](const i64* own, i64 count) {
    for (i64 k = 0; k < count; ++k) {
      const i64 ahead = own[min(k + 8, count - 1)], unit = layout.unit(own[k]);
      __builtin_prefetch(target + layout.target(layout.unit(ahead)), 1);
      __builtin_prefetch(source + layout.source(ahead));
      add_run(target + layout.target(unit), source + layout.source(own[k]), layout.size(unit));
      hot.note(unit - first, target + layout.target(unit), layout.size(unit));
    }
  });
  hot.finish();
}

// The picks of each unit, as linked lists. Tasks own different units, so they share the arrays.
struct Lists {
  i64* heads;  // by unit
  i64* nexts;  // by pick
};

// The 16-bit floats are summed in float, a unit at a time, and rounded once.
template <class T, class Target>
JF_INLINE void sum_widened(Target isa, const Layout layout, Lists lists, T* target, const T* source,
                           i64 first, i64 last) {
  for (i64 unit = first; unit < last; ++unit) lists.heads[unit] = -1;
  for (i64 pick = layout.picks - 1; pick >= 0; --pick) {
    const i64 unit = layout.unit(pick);
    if (!below(unit - first, last - first)) continue;
    lists.nexts[pick] = lists.heads[unit];
    lists.heads[unit] = pick;
  }
  HotSums hot(1, layout.picks);
  for (i64 unit = first; unit < last; ++unit) {
    const i64 ahead = lists.heads[min(unit + 8, last - 1)];
    __builtin_prefetch(source + layout.source(max<i64>(ahead, 0)));
    T* const to = target + layout.target(unit);
    const i64 size = layout.size(unit), head = lists.heads[unit];
    if (head < 0) {
      memset(to, 0, size * sizeof(T));
      continue;
    }
    if (lists.nexts[head] < 0) {
      memcpy(to, source + layout.source(head), size * sizeof(T));
      continue;
    }
    for (i64 column = 0; column < size; column += kTile) {
      const i64 count = min(kTile, size - column);
      float sums[kTile];
      memset(sums, 0, count * sizeof(float));
      for (i64 pick = head; pick >= 0; pick = lists.nexts[pick]) {
        add_widened(isa, sums, source + layout.source(pick) + column, count);
        hot.note(0, sums, count);
      }
      hot.finish();
      hot.restart(0);
      store_narrowed(isa, to + column, sums, count);
    }
  }
}

void sum_units(const Layout& layout, Lists lists, const Move& move, i64 first, i64 last) {
  dispatch(among_reals(real_part(move.target.dtype)), [&](auto real) {
    using T = decltype(real);
    with_isa([&](auto isa) {
      if constexpr (sizeof(T) == 2) {
        sum_widened(isa, layout, lists, move.target.as<T>(), move.source.as<T>(), first, last);
      } else {
        sum_in_place(layout, move.target.as<T>(), move.source.as<T>(), first, last);
      }
    });
  });
}

// Each segment is a unit.
Layout by_segments(Device& device, const Segments& picks, const Tensor& starts) {
  i64* const source_starts = device.call.host_array<i64>(picks.count + 1);
  source_starts[0] = 0;
  device.run(device.tasks_for(picks.count * 24), [&](const Task& task) {
    const i64 first = task.first(picks.chunks()) * Segments::kChunk;
    const i64 last = min(task.last(picks.chunks()) * Segments::kChunk, picks.count);
    i64 row = picks.chunk_starts[task.first(picks.chunks())];
    for (i64 pick = first; pick < last; ++pick)
      source_starts[pick + 1] = row += picks.wide[pick].length;
  });
  return {picks.wide, starts.as<i64>(), source_starts, picks.count, starts.rows - 1};
}

// Groups of `count` segments may be few and long, so each is cut into units that tasks can share.
Layout by_groups(Call& call, const Segments& picks, const Tensor& starts, i64 count, i64 row_bytes) {
  const int bits = max(16 - bit_width(row_bytes), 0);  // a unit has at most 2^bits rows
  const i64 groups = count ? (starts.rows - 1) / count : 0, most = i64{1} << bits;
  const i64* const rows = starts.as<i64>();
  i64* const first_units = call.host_array<i64>(groups + 1);
  i64* const unit_starts = call.host_array<i64>(groups + 1 + (rows[groups * count] >> bits));
  i64 units = 0;
  for (i64 group = 0; group < groups; ++group) {
    first_units[group] = units;
    i64 row = rows[group * count];
    do unit_starts[units++] = row;
    while ((row += most) < rows[(group + 1) * count]);
  }
  first_units[groups] = units;
  unit_starts[units] = rows[groups * count];

  const i64 room = picks.count + (picks.total() >> bits);
  Segment<i64>* const pieces = call.host_array<Segment<i64>>(room);
  i64* const source_starts = call.host_array<i64>(room + 1);
  const Divider by(count);
  i64 size = 0, taken = 0;
  for (i64 pick = 0; groups && pick < picks.count; ++pick) {
    const auto [segment, length] = picks.wide[pick];
    i64 unit = first_units[by.div(segment)], row = 0;
    do pieces[size].from = unit++, source_starts[size++] = taken + row;
    while ((row += most) < length);
    taken += length;
  }
  source_starts[size] = taken;
  return {pieces, unit_starts, source_starts, size, units};
}

}  // namespace

void add_segments(Device& device, const Segments& picks, const Tensor& starts, i64 count,
                  const Move& forward) {
  const Move move{forward.source, forward.target};
  if (move.target.numel() == 0) return;
  Call& call = device.call;
  const i64 row_bytes = move.target.row_bytes();
  Layout layout = count == 1 ? by_segments(device, picks, starts)
                             : by_groups(call, picks, starts, count, row_bytes);
  layout.width = reals(move.target, move.target.width);
  const i64 units = layout.units, *const unit_starts = layout.starts;
  Lists lists{};
  if (is_widened(move.target))
    lists = {call.host_array<i64>(units), call.host_array<i64>(layout.picks)};
  const i64 covered = unit_starts[units], rest = move.target.rows - covered;
  const i64 cost = (move.target.rows + picks.total()) * row_bytes + layout.picks * kPickCost;
  device.run(device.tasks_for(cost), [&](const Task& task) {
    const auto unit_at = [&](i64 index) {
      if (index == 0 || index == task.count) return index ? units : 0;
      return last_at_most(unit_starts, 0, units, task.share(covered, index));
    };
    const i64 first = unit_at(task.index), last = unit_at(task.index + 1);
    if (first < last) sum_units(layout, lists, move, first, last);
    const i64 row = covered + task.first(rest), end = covered + task.last(rest);
    memset(move.target.data + row * row_bytes, 0, (end - row) * row_bytes);
  });
}

}  // namespace jf
