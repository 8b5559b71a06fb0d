// Both adjoints. A task owns a range of the target and adds what falls into it in the order of the
// picks, so the sums have the same bits for any number of threads.
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/row_scatter_add.h"
#include "cpu/segment_scatter_add.h"

namespace jf {
namespace {

constexpr i64 kPickCost = 32;  // in bytes copied
constexpr i64 kTile = 512;

// A layout says, in real values, where each unit of the target starts and where each pick lies.
struct RowLayout {
  const i64* units;
  i64 picks, width, source_stride, target_stride;

  i64 unit(i64 pick) const { return units[pick]; }
  i64 target(i64 unit) const { return unit * target_stride; }
  i64 size(i64) const { return width; }
  i64 source(i64 pick) const { return pick * source_stride; }
  bool dense() const { return target_stride == width; }
};

struct SegmentLayout {
  const Segment<i64>* segments;
  const i64 *starts, *source_starts;
  i64 picks, width;

  i64 unit(i64 pick) const { return segments[pick].from; }
  i64 target(i64 unit) const { return starts[unit] * width; }
  i64 size(i64 unit) const { return (starts[unit + 1] - starts[unit]) * width; }
  i64 source(i64 pick) const { return source_starts[pick] * width; }
  bool dense() const { return true; }
};

template <class T>
JF_INLINE void add_run(T* to, const T* from, i64 count) {
  typedef T Wide __attribute__((vector_size(32), aligned(1), may_alias));
  typedef T Narrow __attribute__((vector_size(16), aligned(1), may_alias));
  constexpr i64 kLanes = 32 / sizeof(T);
  for (; count >= kLanes; count -= kLanes, to += kLanes, from += kLanes) {
    *reinterpret_cast<Wide*>(to) += *reinterpret_cast<const Wide*>(from);
  }
  if (count >= kLanes / 2) {
    *reinterpret_cast<Narrow*>(to) += *reinterpret_cast<const Narrow*>(from);
    count -= kLanes / 2, to += kLanes / 2, from += kLanes / 2;
  }
  for (i64 k = 0; k < kLanes / 2 - 1 && k < count; ++k) to[k] += from[k];
}

// Calls `use(picks, count)` with the picks, a tile at a time, whose unit is in [first, last).
template <class Layout, class Use>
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
template <class T, class Layout>
JF_INLINE void sum_in_place(const Layout layout, T* target, const T* source, i64 first, i64 last) {
  if (layout.dense()) {
    memset(target + layout.target(first), 0, (layout.target(last) - layout.target(first)) * sizeof(T));
  } else {
    for (i64 u = first; u < last; ++u) memset(target + layout.target(u), 0, layout.size(u) * sizeof(T));
  }
  for_own_picks(layout, first, last, [&](const i64* own, i64 count) {
    for (i64 k = 0; k < count; ++k) {
      const i64 ahead = own[min(k + 8, count - 1)], unit = layout.unit(own[k]);
      __builtin_prefetch(target + layout.target(layout.unit(ahead)), 1);
      __builtin_prefetch(source + layout.source(ahead));
      add_run(target + layout.target(unit), source + layout.source(own[k]), layout.size(unit));
    }
  });
}

// The picks of each unit, as linked lists. Tasks own different units, so they share the arrays.
struct Lists {
  i64* heads;  // by unit
  i64* nexts;  // by pick
};

template <class Target, class T>
void add_widened(Target, float* sums, const T* from, i64 count) {
  for (i64 k = 0; k < count; ++k) sums[k] += from[k];
}

template <class Target, class T>
void store_narrowed(Target, T* to, const float* sums, i64 count) {
  for (i64 k = 0; k < count; ++k) to[k] = T(sums[k]);
}

#ifdef __x86_64__
template <class Target, class = std::enable_if_t<(Target::kBytes > 16)>>
[[JF_AVX2]] void add_widened(Target, float* sums, const Half* from, i64 count) {
  for (; count >= 8; count -= 8, sums += 8, from += 8) {
    const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    _mm256_storeu_ps(sums, _mm256_add_ps(_mm256_loadu_ps(sums), wide));
  }
  add_widened(Portable{}, sums, from, count);
}

template <class Target, class = std::enable_if_t<(Target::kBytes > 16)>>
[[JF_AVX2]] void store_narrowed(Target, Half* to, const float* sums, i64 count) {
  for (; count >= 8; count -= 8, sums += 8, to += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(_mm256_loadu_ps(sums), 0));
  }
  store_narrowed(Portable{}, to, sums, count);
}
#endif

// The 16-bit floats are summed in float, a unit at a time, and rounded once.
template <class T, class Target, class Layout>
JF_INLINE void sum_widened(Target isa, const Layout layout, Lists lists, T* target, const T* source,
                           i64 first, i64 last) {
  for (i64 unit = first; unit < last; ++unit) lists.heads[unit] = -1;
  for (i64 pick = layout.picks - 1; pick >= 0; --pick) {
    const i64 unit = layout.unit(pick);
    if (!below(unit - first, last - first)) continue;
    lists.nexts[pick] = lists.heads[unit];
    lists.heads[unit] = pick;
  }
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
      }
      store_narrowed(isa, to + column, sums, count);
    }
  }
}

bool needs_lists(const Tensor& target) { return bytes_of(real_part(target.dtype)) == 2; }

i64 reals(const Tensor& tensor, i64 elements) {
  return elements * (real_part(tensor.dtype) == tensor.dtype ? 1 : 2);
}

template <class Layout>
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

}  // namespace

void row_scatter_add(Device& device, RowChooser choose, TensorList targets, TensorList sources) {
  Call& call = device.call;
  struct Group {
    i64* rows;
    Lists lists;
  }* const groups = call.host_array<Group>(targets.size);
  i64 picks = 0, listed = 0;
  for (i64 g = 0; g < targets.size; ++g) {
    picks = saturating_add(picks, sources[g].rows);
    if (!needs_lists(targets[g]) || targets[g].width == 0) continue;
    listed = saturating_add(listed, sources[g].rows + targets[g].rows);
  }
  i64* scratch = call.host_array<i64>(saturating_add(picks, listed));
  const auto take = [&](i64 count) { return (scratch += count) - count; };
  for (i64 g = 0; g < targets.size; ++g) {
    groups[g] = {take(sources[g].rows), {}};
    if (!needs_lists(targets[g]) || targets[g].width == 0) continue;
    groups[g].lists = {take(targets[g].rows), take(sources[g].rows)};
  }

  const GroupedWork choosing(call, targets.size, [&](i64 g) { return GroupedWork::Group{sources[g].rows, 16}; });
  device.run(device.tasks_for(choosing.cost()), [&](const Task& task) {
    choosing.for_share(task, [&](i64 g, i64 first, i64 last) {
      return choose(task.failure, g, first, last - first, groups[g].rows + first);
    });
  });

  const GroupedWork summing(call, targets.size, [&](i64 g) {
    const i64 rows = targets[g].width ? targets[g].rows : 0, bytes = targets[g].row_bytes();
    return GroupedWork::Group{rows, rows ? bytes + sources[g].rows * (bytes + kPickCost) / rows : 0};
  });
  device.run(device.tasks_for(summing.cost()), [&](const Task& task) {
    summing.for_share(task, [&](i64 g, i64 first, i64 last) {
      const Tensor &target = targets[g], &source = sources[g];
      const RowLayout layout{groups[g].rows, source.rows, reals(target, target.width),
                             reals(source, source.stride), reals(target, target.stride)};
      sum_units(layout, groups[g].lists, {target, source}, first, last);
      return true;
    });
  });
}

void add_segments(Device& device, const Segments& picks, const Tensor& starts, const Move& move) {
  if (move.target.numel() == 0) return;
  Call& call = device.call;
  const i64 units = starts.rows - 1, row_bytes = move.target.row_bytes();
  const i64* const unit_starts = starts.as<i64>();
  i64* const source_starts = call.host_array<i64>(picks.count + 1);
  source_starts[0] = 0;
  device.run(device.tasks_for(picks.count * 24), [&](const Task& task) {
    const i64 first = task.first(picks.chunks()) * Segments::kChunk;
    const i64 last = min(task.last(picks.chunks()) * Segments::kChunk, picks.count);
    i64 row = picks.chunk_starts[task.first(picks.chunks())];
    for (i64 pick = first; pick < last; ++pick) source_starts[pick + 1] = row += picks.wide[pick].length;
  });

  const SegmentLayout layout{picks.wide, unit_starts, source_starts, picks.count,
                             reals(move.target, move.target.width)};
  Lists lists{};
  if (needs_lists(move.target)) lists = {call.host_array<i64>(units), call.host_array<i64>(picks.count)};
  const i64 covered = unit_starts[units], rest = move.target.rows - covered;
  const i64 cost = (move.target.rows + picks.total()) * row_bytes + picks.count * kPickCost;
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
