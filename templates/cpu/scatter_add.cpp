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

template <int kWidth>
using Width = std::integral_constant<int, kWidth>;

// In real values: where each segment of the target starts, and where each pick lies.
struct SegmentLayout {
  const Segment<i64>* segments;
  const i64 *starts, *source_starts;
  i64 picks, width;

  i64 unit(i64 pick) const { return segments[pick].from; }
  i64 target(i64 unit) const { return starts[unit] * width; }
  i64 size(i64 unit) const { return (starts[unit + 1] - starts[unit]) * width; }
  i64 source(i64 pick) const { return source_starts[pick] * width; }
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
  memset(target + layout.target(first), 0,
         (layout.target(last) - layout.target(first)) * sizeof(T));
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

bool is_widened(const Tensor& target) { return bytes_of(real_part(target.dtype)) == 2; }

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

namespace {

// kWidth is 0 for a width that is known only at run time.
template <int kWidth, class Target, class Sum, class T>
JF_INLINE void add_rows(Target isa, Sum* sums, i64 sum_stride, const T* source, i64 source_stride,
                        i64 width, const i64* rows, const i64* picks, i64 count) {
  for (i64 k = 0; k < count; ++k) {
    Sum* const to = sums + rows[k] * sum_stride;
    const T* const from = source + picks[k] * source_stride;
    const i64 size = kWidth ? kWidth : width, ahead = min(k + 12, count - 1);
    for (i64 at = 0; at < min<i64>(size * sizeof(Sum), 256); at += 64) {
      prefetch_to_write(sums + rows[ahead] * sum_stride, at);
      __builtin_prefetch(reinterpret_cast<const char*>(source + picks[ahead] * source_stride) +
                         at * sizeof(T) / sizeof(Sum));
    }
    if constexpr (sizeof(T) == 2) {
      add_widened(isa, to, from, size);
    } else {
      add_run(to, from, size);
    }
  }
}

// Sums rows [first, last) of one target. The 16-bit floats are summed in `wide`, and rounded once.
template <class T, class Target>
JF_INLINE bool sum_rows(Target isa, const RowChooser& choose, Failure& failure, const Move& move,
                        i64 group, i64 first, i64 last, float* wide) {
  constexpr bool kWidened = sizeof(T) == 2;
  const i64 width = reals(move.target, move.target.width), picks = move.source.rows;
  const i64 target_stride = reals(move.target, move.target.stride),
            source_stride = reals(move.source, move.source.stride);
  T* const target = move.target.as<T>() + first * target_stride;
  auto* const sums =
      reinterpret_cast<Accumulator<T>*>(kWidened ? static_cast<void*>(wide) : target);
  const i64 stride = kWidened ? width : target_stride;
  if (stride == width) {
    memset(sums, 0, (last - first) * width * sizeof(*sums));
  } else {
    for (i64 row = 0; row < last - first; ++row)
      memset(sums + row * stride, 0, width * sizeof(*sums));
  }
  for (i64 base = 0, rows[kTile], own[kTile]; base < picks; base += kTile) {
    const i64 size = min(kTile, picks - base);
    if (!choose(failure, group, base, size, rows)) return false;
    i64 count = size;
    if (last - first == move.target.rows) {
      for (i64 k = 0; k < size; ++k) own[k] = base + k;
    } else {
      count = 0;
      for (i64 k = 0; k < size; ++k) {
        const i64 row = rows[k] - first;
        rows[count] = row, own[count] = base + k;
        count += below(row, last - first);
      }
    }
    const auto add = [&](auto known) {
      add_rows<known>(isa, sums, stride, move.source.as<T>(), source_stride, width, rows, own,
                      count);
      return true;
    };
    const auto add_if = [&](auto... known) {
      ((width == known && add(known)) || ... || add(Width<0>{}));
    };
    if constexpr (std::is_same_v<T, double>) {
      add_if();
    } else {
      add_if(Width<1>{}, Width<4>{}, Width<8>{}, Width<16>{}, Width<32>{}, Width<64>{});
    }
  }
  if constexpr (kWidened) {
    if (target_stride == width)
      return store_narrowed(isa, target, sums, (last - first) * width), true;
    for (i64 row = 0; row < last - first; ++row)
      store_narrowed(isa, target + row * target_stride, sums + row * width, width);
  }
  return true;
}

}  // namespace

void row_scatter_add(Device& device, RowChooser choose, TensorList targets, TensorList sources) {
  const GroupedWork work(device.call, targets.size, [&](i64 g) {
    const i64 rows = targets[g].width ? targets[g].rows : 0, bytes = targets[g].row_bytes();
    return GroupedWork::Group{rows,
                              rows ? bytes + sources[g].rows * (bytes + kPickCost) / rows : 0};
  });
  const i64 tasks = device.tasks_for(work.cost());
  float** const wide = device.call.host_array<float*>(tasks);
  for (i64 index = 0; index < tasks; ++index) {
    Failure unused;
    i64 most = 0;
    work.for_share({index, tasks, unused}, [&](i64 g, i64 first, i64 last) {
      if (is_widened(targets[g]))
        most = max(most, (last - first) * reals(targets[g], targets[g].width));
      return true;
    });
    wide[index] = device.call.host_array<float>(most);
  }
  const Failure failure = device.attempt(tasks, [&](const Task& task) {
    work.for_share(task, [&](i64 g, i64 first, i64 last) {
      bool passed = true;
      among_reals(real_part(targets[g].dtype)).choose([&](auto real) {
        passed = with_isa([&](auto isa) {
          return sum_rows<decltype(real)>(isa, choose, task.failure, {targets[g], sources[g]}, g,
                                          first, last, wide[task.index]);
        });
      });
      return passed;
    });
  });
  // No task has seen the picks of an empty target, and one of those may be the first to fail.
  for (i64 g = 0; g < targets.size; ++g) {
    if (!failure && targets[g].numel()) continue;
    Failure first;
    for (i64 base = 0, rows[kTile]; base < sources[g].rows; base += kTile) {
      choose(first, g, base, min(kTile, sources[g].rows - base), rows);
      device.raise_if(first);
    }
  }
  device.raise_if(failure);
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
    for (i64 pick = first; pick < last; ++pick)
      source_starts[pick + 1] = row += picks.wide[pick].length;
  });

  const SegmentLayout layout{picks.wide, unit_starts, source_starts, picks.count,
                             reals(move.target, move.target.width)};
  Lists lists{};
  if (is_widened(move.target))
    lists = {call.host_array<i64>(units), call.host_array<i64>(picks.count)};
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
