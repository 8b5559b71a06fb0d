// run_scatter_add: rows are added to runs that may overlap, in a target that starts as zeros.
#pragma once

#include "cpu/segments.h"

namespace jf {

// `forward` took the runs out of its source, which now gets their sums from its target. If that
// `repeats`, it has one row for each run.
void add_runs(Device& device, const Segments& runs, const Move& forward, bool repeats);

}  // namespace jf
