// Sums that a tile makes in several iterations, or that several pieces of a tile make together.
#pragma once

#include "cuda/products/layout.cuh"

namespace jf::tiles {

constexpr i64 kLeastTerms = 512;  // a tile with no more is never cut

// A record has this before each of its sheets of totals.
struct Heading {
  char* data;  // of the tensor that they are for
  u64 origin, down;
  i64 bytes;  // up to the next heading
  int rows, width, piece, pieces;
  DType dtype;
};

constexpr i64 kHeadingBytes = 64;
static_assert(sizeof(Heading) <= kHeadingBytes);

// Adds up the pieces of the tiles that were cut, in their order, and writes the results.
void join_pieces(Device& device, const Job& job, int total_bytes);

}  // namespace jf::tiles
