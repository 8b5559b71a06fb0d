#include "cpu/run_scatter_add.h"

#include "cpu/runs.h"
#include "cpu/sums.h"

namespace jf {
namespace {

// Rows [first, last) of the sums start at `sums`. `width` is in real values.
template <class T, class Target>
JF_INLINE void sum_band(Target isa, const Segments runs, Accumulator<T>* sums, const T* packed,
                        i64 width, bool repeats, i64 first, i64 last) {
  struct Piece {
    i64 to, from, rows;
  } own[kTile + 1];
  memset(sums, 0, (last - first) * width * sizeof(*sums));
  HotSums hot = hot_sums_for<T>(last - first, runs.count);
  for (i64 base = 0, taken = 0; base < runs.count; base += kTile) {
    i64 count = 0;
    for (i64 index = base, end = min(base + kTile, runs.count); index < end; ++index) {
      const RunSpan run = run_at(runs, index);
      const i64 start = max(run.from, first), rows = min(run.end, last) - start;
      own[count] = {start - first, repeats ? index : taken + (min(start, run.end) - run.from), rows};
      count += rows > 0;
      taken += run.length;
    }
    for (i64 k = 0; k < count; ++k) {
      const Piece &piece = own[k], &ahead = own[min(k + 8, count - 1)];
      prefetch_to_write(sums + ahead.to * width, 0);
      __builtin_prefetch(packed + ahead.from * width);
      const i64 times = repeats ? piece.rows : 1, size = repeats ? width : piece.rows * width;
      for (i64 row = 0; row < times; ++row) {
        add_terms(isa, sums + (piece.to + row) * width, packed + piece.from * width, size);
      }
      hot.note(piece.to, piece.rows, sums + piece.to * width, width);
    }
  }
  hot.finish();
}

}  // namespace

void add_runs(Device& device, const Segments& runs, const Move& forward, bool repeats) {
  const Tensor& target = forward.source;
  if (target.numel() == 0) return;
  const i64 width = reals(target, target.width);
  const i64 moved = saturating_mul(saturating_add(target.rows, runs.total()), target.row_bytes());
  const i64 tasks = device.tasks_for(saturating_add(moved, runs.count * kRunCost));
  // A band of rows stays in the cache from its zeros to its last sum. Each band reads all runs
  // again, so it is large enough to outweigh that. The 16-bit floats are summed in float.
  const i64 wanted = max<i64>(max<i64>(1 << 15, 32 * runs.count) / width, 1);
  const i64 band = min(wanted, ceil_div(target.rows, tasks));
  float* const wide = device.call.host_array<float>(is_widened(target) ? tasks * band * width : 0);
  device.run(tasks, [&](const Task& task) {
    among_reals(real_part(target.dtype)).choose([&](auto real) {
      using T = decltype(real);
      const T* const packed = forward.target.as<T>();
      with_isa([&](auto isa) {
        for (i64 first = task.first(target.rows), end = task.last(target.rows); first < end;) {
          const i64 last = min(first + band, end);
          T* const to = target.as<T>() + first * width;
          if constexpr (sizeof(T) == 2) {
            float* const sums = wide + task.index * band * width;
            sum_band(isa, runs, sums, packed, width, repeats, first, last);
            store_narrowed(isa, to, sums, (last - first) * width);
          } else {
            sum_band(isa, runs, to, packed, width, repeats, first, last);
          }
          first = last;
        }
      });
    });
  });
}

}  // namespace jf
