// Shares the elements of segments among tasks, so that a giant segment and many empty ones both
// split evenly.
#pragma once

#include "cpu/device.h"
#include "include/ragged.h"

namespace jf {

// A task takes the elements and the segments from its own cut to the next one. The element may be
// inside the segment.
struct Cut {
  i64 segment, element;
};

struct RaggedWork {
  Ragged ragged;
  i64 element_cost, segment_cost;  // in bytes copied

  i64 cost() const {
    return saturating_add(saturating_mul(ragged.elements, element_cost),
                          saturating_mul(ragged.segments, segment_cost));
  }

  // The cost of what lies before a segment.
  i64 operator[](i64 segment) const {
    return saturating_add(saturating_mul(ragged.starts[segment], element_cost),
                          saturating_mul(segment, segment_cost));
  }

  Cut cut(i64 index, i64 tasks) const {
    if (index == 0) return {0, 0};
    if (index == tasks) return {ragged.segments, ragged.elements};
    const i64 done = cost() / tasks * index,
              segment = last_at_most(*this, 0, ragged.segments - 1, done);
    const i64 inside = (done - (*this)[segment]) / element_cost;
    return {segment, min(ragged.starts[segment] + inside, ragged.starts[segment + 1])};
  }
};

}  // namespace jf
