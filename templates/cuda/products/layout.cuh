// How a step with products is shared out, and where a block of threads keeps what it holds.
//
// A tile is up to 64 neighbouring queries of one bag and head, and each of a block's four warps has
// 16 of them. They go through their keys 32 at a time. Blocks take tiles from one list until none
// is left, so a long bag is spread over the device.
//
// Sums for each key get a launch of their own, in which the keys take the part of the queries. A
// tile with far more terms than the others is then cut into pieces, whose totals are added in
// order. No result depends on the device or on timing.
#pragma once

#include <initializer_list>

#include "cuda/device.cuh"

namespace jf::tiles {

constexpr int kRows = 16, kKeys = 32;  // of a warp's pairs
constexpr int kTileWarps = 4, kQueries = kRows * kTileWarps, kTileThreads = kWarp * kTileWarps;
constexpr int kSquare = 664;  // the room for a warp's pairs: see Square

struct Range {
  i64 start, stop;

  JF_INLINE i64 length() const {
    return stop > start ? i64(min<u64>(u64(stop) - u64(start), i64{1} << 62)) : 0;
  }
};

// A bag's queries and, if its tiles may be cut, about how many terms each of their sums has.
struct Bag {
  Range queries;
  i64 terms;
};

// All but the last three are in shared memory, unless the call's rows are too wide for that.
enum class Use {
  Numbers,     // one for each query
  QueryRows,   // an operand of a product
  KeyNumbers,  // this and the next two have two stages: one is read while the other is filled
  KeyRows,
  Weights,  // an operand with a number for each pair
  Squares,  // a number for each pair, where its warp can look it up
  Sheet,    // a row for each query
  Sums,     // the same, for formats that do not keep their sums in registers
  Totals,   // the same, over all iterations of a tile's own loops
};

// Those of different phases share their memory, but for those of phase 0.
struct Need {
  Use use;
  int phase;
  i64 width;
};

struct Slot {
  i64 offset, stage_bytes;
  int stride;
};

// What the generator knows of a launch, with the sizes of one call.
struct Work {
  i64 bags, heads;
  i64 queries;            // of all bags together, at most
  i64 terms = 0;          // of any `Bag`, at most
  i64 iterations = 1;     // of a tile's own loops
  bool is_plain = true;   // it runs all of those
  bool backwards = true;  // later tiles of a bag are likely to take longer
};

// The sizes of a format's types.
struct Bytes {
  int element, real, total;
};

struct Progress {
  Atomic taken;  // tiles, after the first of each block
  i64 records;
};

struct Job {
  i64 bags, heads, iterations;
  bool is_plain, backwards;
  i64 *starts, *first_records;  // for each bag: the pieces before it, and the records of those
  Progress* progress;
  i64 capacity, record_bytes;  // each piece of a tile that is cut leaves a record of its totals
  char* records;
  i64 near_bytes, far_bytes;  // of one block
  i64 totals;                 // where in `far` it has a record of its own
  char *near, *far;           // with no `near`, that is in shared memory
};

// Fills a slot for each need. The job has no memory yet.
Job lay_out(Device& device, const Work& work, std::initializer_list<Need> needs, Bytes bytes,
            Slot* slots);

// Gives the job its memory, and returns how many blocks to launch, which is at most `resident`.
int provide(Device& device, const Work& work, bool is_shared, int resident, Job& job);

// From the fastest to the most general.
enum class Fit { Float16, Bfloat16, Floats, Doubles };

// For a call in float32, from the tensors that its products read.
Fit fit_of(std::initializer_list<Tensor> operands);

}  // namespace jf::tiles
