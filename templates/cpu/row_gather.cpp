#include "cpu/row_gather.h"

namespace jf {
namespace {

constexpr i64 kTile = 512;     // picks whose row numbers are held at once
constexpr i64 kPickCost = 32;  // in bytes copied
constexpr i64 kBand = 256;     // rows of a shared output that are filled together

bool gather(const RowChooser& choose, Failure& failure, const Tensor& target, const Tensor& source,
            i64 group, i64 first, i64 last) {
  for (i64 rows[kTile]; first < last; first += kTile) {
    const i64 count = min(kTile, last - first);
    if (!choose(failure, group, first, count, rows)) return false;
    gather_rows(Rows(target, first), Rows(source), rows, count, target.row_bytes());
  }
  return true;
}

}  // namespace

void row_gather(Device& device, RowChooser choose, TensorList targets, TensorList sources) {
  const GroupedWork work(device.call, targets.size, [&](i64 group) {
    return GroupedWork::Group{targets[group].rows,
                              saturating_add(targets[group].row_bytes(), kPickCost)};
  });
  const i64 tasks = device.tasks_for(work.cost());

  // Targets that lie side by side share cache lines, so they are filled a band of rows at a time.
  // That order finds some failure, but not the first; the plain order below then reports it.
  if (targets.size > 1 && targets[0].stride != targets[0].width) {
    const Failure failure = device.attempt(tasks, [&](const Task& task) {
      const i64 last = task.last(targets[0].rows);
      for (i64 first = task.first(targets[0].rows); first < last; first += kBand) {
        for (i64 g = 0; g < targets.size; ++g) {
          if (!gather(choose, task.failure, targets[g], sources[g], g, first,
                      min(first + kBand, last)))
            return;
        }
      }
    });
    if (!failure) return;
  }
  device.run(tasks, [&](const Task& task) {
    work.for_share(task, [&](i64 g, i64 first, i64 last) {
      return gather(choose, task.failure, targets[g], sources[g], g, first, last);
    });
  });
}

}  // namespace jf
