// How a step that computes on rows is shared out.
//
// A team of up to 32 threads takes one iteration of the outermost loop. The team has groups, which
// share out the loops just inside that one, and a group has lanes, which share out each row.
//
// A team that comes to a very long loop lists its iteration as several pieces, and leaves it.
// A second launch gives each piece a warp, once in each phase. Phase n computes the pieces' partial
// results of the iteration's n-th reduction, and the last phase stores.
//
// The order of every sum follows from the sizes of the call, never from the device or from timing.
#pragma once

#include <initializer_list>

#include "cuda/device.cuh"
#include "cuda/rows/formats.cuh"

namespace jf::teams {

constexpr int kWarpBits = 5;
constexpr int kBlock =
    2 * kWarp;  // small, as a block holds its registers until its longest bag ends

// What the generator knows of a step, with the sizes of one call.
struct Work {
  i64 iterations;     // at least one
  i64 width;          // of the widest row
  i64 inner;          // about how many inner iterations there are in all
  int reductions;     // that a team shares out
  int tables;         // rows that a thread keeps
  int element_bytes;  // of the widest type in either of those, if that is no Real
  bool nested;        // an inner iteration has loops of its own
  bool inner_stores;  // inner iterations store
  bool cuts;          // an iteration may be worth cutting
};

struct Piece {
  i64 iteration;
  int first, count;  // of its iteration's pieces
};

struct Job {
  i64 iterations;
  Fit fit;
  int chunks, lane_bits, team_bits;
  bool in_phases;  // this is the second launch
  int last_phase;
  int piece_bits;  // a piece has at least 2^piece_bits inner iterations
  int cell_bytes;  // of one thread's part of a row, in `partials` and `tables`
  bool inner_stores;
  int capacity;  // of `pieces`; with 0, nothing is cut
  // The pieces that have been listed, and the tasks that have been taken. Both start at kBlank.
  Atomic *listed, *taken;
  Piece* pieces;
  Atomic* finished;  // at an iteration's first piece: how many of its tasks
  char *partials, *tables;
};

struct Plan {
  Job job;
  int blocks, blocks_of_phases;
};

// For a format in which a thread holds `size` elements of `real_bytes`. A multiprocessor has room
// for `resident` blocks.
Plan plan(Device& device, const Work& work, Fit fit, int size, int real_bytes, int resident);

// For a call in float32. `own` and `wide` are the tensors that a Format's accessors of those names
// serve.
Fit fit_of(std::initializer_list<TensorList> own, std::initializer_list<TensorList> wide,
           std::initializer_list<i64> widths);

i64 most_rows(std::initializer_list<TensorList> lists);
i64 widest_row(std::initializer_list<TensorList> lists);
i64 greatest(std::initializer_list<i64> sizes);

}  // namespace jf::teams
