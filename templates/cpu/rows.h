// Copies of single rows by number, and the half that both row patterns share.
#pragma once

#include "cpu/device.h"

namespace jf {

// Rows that are `stride` bytes apart.
struct Rows {
  char* data;
  i64 stride;

  explicit Rows(const Tensor& tensor, i64 first = 0)
      : data(tensor.data + first * tensor.stride_bytes()), stride(tensor.stride_bytes()) {}
};

// to[k] = from[index[k]], and to[index[k]] = from[k], for k below `count`.
void gather_rows(Rows to, Rows from, const i64* index, i64 count, i64 row_bytes);
void scatter_rows(Rows to, Rows from, const i64* index, i64 count, i64 row_bytes);

// A step that names a row for each pick of each group, with its type hidden.
class RowChooser {
 public:
  template <class Step>
  RowChooser(const Step& step) : step_(&step), choose_(choose_with<Step>) {}

  // Fills `rows` for picks [first, first + count) of `group`. False if a check failed.
  bool operator()(Failure& failure, i64 group, i64 first, i64 count, i64* rows) const {
    return choose_(step_, failure, group, first, count, rows);
  }

 private:
  template <class Step>
  static bool choose_with(const void* shared, Failure& failure, i64 group, i64 first, i64 count,
                          i64* rows) {
    const Step step = *static_cast<const Step*>(shared);
    const auto hoisted = step.hoist(group);
    Context<> context{failure};
    for (i64 k = 0; k < count; ++k) {
      typename Step::Values values;
      if (!step.compute(context, hoisted, group, first + k, values)) return false;
      rows[k] = values.row;
    }
    return true;
  }

  const void* step_;
  bool (*choose_)(const void*, Failure&, i64, i64, i64, i64*);
};

// Cuts work that comes in groups, each of some items of equal cost, into even shares.
class GroupedWork {
 public:
  struct Group {
    i64 items, item_cost;
  };

  template <class Describe>
  GroupedWork(Call& call, i64 count, Describe describe)
      : count_(count),
        groups_(call.host_array<Group>(count)),
        costs_(call.host_array<i64>(count + 1)) {
    costs_[0] = 0;
    for (i64 group = 0; group < count; ++group) {
      const Group& g = groups_[group] = describe(group);
      costs_[group + 1] = saturating_add(costs_[group], saturating_mul(g.items, g.item_cost));
    }
  }

  i64 cost() const { return costs_[count_]; }

  // Calls `use(group, first, last)` for the task's items, in order, until it returns false.
  template <class Use>
  void for_share(const Task& task, Use use) const {
    const Point begin = point(task, task.index), end = point(task, task.index + 1);
    for (i64 group = begin.group; group <= end.group && group < count_; ++group) {
      const i64 first = group == begin.group ? begin.item : 0;
      const i64 last = group == end.group ? end.item : groups_[group].items;
      if (first < last && !use(group, first, last)) return;
    }
  }

 private:
  struct Point {
    i64 group, item;
  };

  Point point(const Task& task, i64 index) const {
    if (index == 0 || index == task.count) return {index ? count_ : 0, 0};
    const i64 done = task.share(cost(), index), group = last_at_most(costs_, 0, count_ - 1, done);
    const Group& g = groups_[group];
    return {group, min(g.items, (done - costs_[group]) / max<i64>(g.item_cost, 1))};
  }

  i64 count_;
  Group* groups_;
  i64* costs_;
};

}  // namespace jf
