// The memory of one slot of a recurrence: see codegen/jagforge/kernel/recurrence.py.
#pragma once

#include "include/base.h"

namespace jf {

struct Cell {
  i64 width;
  int element_bytes;  // or 0, for the floats of rows
  bool is_state;      // then it has two halves
};

template <int kCells>
struct Cells {
  i64 starts[kCells + 1], halves[kCells + 1];  // in bytes; the last start is where all end
  i64 widths[kCells + 1];

  // Each half starts at a multiple of `unit`.
  Cells(const Cell* cells, int real_bytes, int unit) {
    starts[0] = 0;
    for (int at = 0; at < kCells; ++at) {
      const Cell& cell = cells[at];
      const i64 bytes = saturating_mul(cell.width, cell.element_bytes ?: real_bytes);
      const i64 half = saturating_mul(max<i64>(ceil_div(bytes, unit), 1), unit);
      widths[at] = cell.width, halves[at] = cell.is_state ? half : 0;
      starts[at + 1] = saturating_add(starts[at], saturating_add(half, halves[at]));
    }
  }

  JF_INLINE i64 start(int cell, bool second) const {
    return starts[cell] + (second ? halves[cell] : 0);
  }
};

}  // namespace jf
