#include "cpu/row_scatter_add.h"

#include "cpu/sums.h"

namespace jf {
namespace {

template <int kWidth>
using Width = std::integral_constant<int, kWidth>;

// kWidth is 0 for a width that is known only at run time.
template <int kWidth, class Target, class Sum, class T>
JF_INLINE void add_rows(Target isa, Sum* sums, i64 sum_stride, const T* source, i64 source_stride,
                        i64 width, const i64* rows, const i64* picks, i64 count, HotSums& hot) {
  for (i64 k = 0; k < count; ++k) {
    Sum* const to = sums + rows[k] * sum_stride;
    const T* const from = source + picks[k] * source_stride;
    const i64 size = kWidth ? kWidth : width, ahead = min(k + 12, count - 1);
    for (i64 at = 0; at < min<i64>(size * sizeof(Sum), 256); at += 64) {
      prefetch_to_write(sums + rows[ahead] * sum_stride, at);
      __builtin_prefetch(reinterpret_cast<const char*>(source + picks[ahead] * source_stride) +
                         at * sizeof(T) / sizeof(Sum));
    }
    add_terms(isa, to, from, size);
    hot.note(rows[k], to, size);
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
  HotSums hot = hot_sums_for<T>(last - first, picks);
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
                      count, hot);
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
  hot.finish();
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
  // Widened sums are kept for a band of rows at a time. Each band reads all picks again, so it is
  // large enough to outweigh that.
  const auto band = [&](i64 g) {
    if (!is_widened(targets[g])) return targets[g].rows;
    return max<i64>(max<i64>(1 << 18, 16 * sources[g].rows) / reals(targets[g], targets[g].width),
                    1);
  };
  const i64 tasks = device.tasks_for(work.cost());
  float** const wide = device.call.host_array<float*>(tasks);
  for (i64 index = 0; index < tasks; ++index) {
    Failure unused;
    i64 most = 0;
    work.for_share({index, tasks, unused}, [&](i64 g, i64 first, i64 last) {
      const i64 values = min(last - first, band(g)) * reals(targets[g], targets[g].width);
      most = max(most, is_widened(targets[g]) ? values : 0);
      return true;
    });
    wide[index] = device.call.host_array<float>(most);
  }
  const Failure failure = device.attempt(tasks, [&](const Task& task) {
    work.for_share(task, [&](i64 g, i64 first, i64 last) {
      bool passed = true;
      for (const i64 rows = band(g); passed && first < last; first += rows) {
        among_reals(real_part(targets[g].dtype)).choose([&](auto real) {
          passed = with_isa([&](auto isa) {
            return sum_rows<decltype(real)>(isa, choose, task.failure, {targets[g], sources[g]}, g,
                                            first, min(first + rows, last), wide[task.index]);
          });
        });
      }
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

}  // namespace jf
