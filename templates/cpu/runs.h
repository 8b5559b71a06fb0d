// Measured runs as their adjoints read them, whichever form they are kept in.
#pragma once

#include "cpu/segments.h"

namespace jf {

constexpr i64 kRunCost = 48;  // in bytes copied

// Rows [from, end) of the loose tensor take up `length` rows of the packed one.
struct RunSpan {
  i64 from, end, length;
};

JF_INLINE RunSpan run_at(const Segments& runs, i64 index) {
  const Segment<i64> run = runs.narrow
                               ? Segment<i64>{runs.narrow[index].from, runs.narrow[index].length}
                               : runs.wide[index];
  return {run.from, run.from + (runs.copied ? runs.copied[index] : run.length), run.length};
}

}  // namespace jf
