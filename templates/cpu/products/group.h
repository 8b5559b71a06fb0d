// The tiles that add to the same sums, such as those of one bag and head.
//
// A group belongs to one worker, and workers that have run out of groups help with its tiles. Tiles
// are cut by their sizes alone, and add in their order, so no result depends on the threads.
#pragma once

#include <initializer_list>

#include "cpu/products/tile.h"

namespace jf::products {

// Some neighbouring indices of one of a tensor's dimensions, which has `size`.
struct Extent {
  i64 start, stop, size;
};

template <class Real>
class Group;

// The sums for a box of a tensor. No other group has an element of that box.
template <class Real>
class KeySums {
 public:
  // Adds a row times the factor to each live key's sums. `indices` name the first column of the
  // block's first key, which is their entry `key_index`.
  void add(const KeyBlock& block, Panel<Real> terms, Real factor, i64 width,
           std::initializer_list<i64> indices, int key_index) const;

 private:
  friend class Group<Real>;
  static constexpr int kMostIndices = 10;

  // Calls `use(sums, position, count)` for each run of neighbours in the tensor.
  template <class Use>
  void for_lines(Use use, int dim = 0, i64 own = 0, i64 position = 0) const;

  const Multiplier<Real>* code_;
  Tensor target_;
  Extent box_[kMostIndices];
  i64 strides_[kMostIndices], size_, run_;
  int dims_, split_dims_, slot_;  // the later dimensions make one run
  Real* data_;
  bool in_place_;
  KeySums* next_;
};

template <class Real>
class Group {
 public:
  // It takes five slots. A tile has up to `queries` queries, and `loops` values in its `item`.
  // With `heads`, each tile goes through all of those itself.
  Group(Worker& worker, int slot, const Multiplier<Real>& code, int queries, int loops, bool heads)
      : worker_(worker),
        code_(code),
        slot_(slot),
        queries_(queries),
        stride_(loops + 2),
        heads_(heads) {}

  // Makes the tiles of a range of queries.
  void add(i64 start, i64 stop, std::initializer_list<i64> item);
  // It takes three slots. `run` writes all of the box, if the tensor is present.
  const KeySums<Real>* sums(int slot, const Tensor& target, std::initializer_list<Extent> box);

  template <class Body>
  void run(const Body& body) {
    run_tiles(body);
  }

 private:
  using Body = Callback<void, Worker&, const Tile<Real>&>;
  void run_tiles(Body body);
  void share(Body body, i64 first, i64 last);

  Worker& worker_;
  const Multiplier<Real>& code_;
  int slot_, queries_, stride_;
  bool heads_;
  i64* items_ = nullptr;
  i64 tiles_ = 0;
  KeySums<Real>* sums_ = nullptr;
};

}  // namespace jf::products
