// Finds the blocks of keys in which a tile has live pairs.
#pragma once

#include "cuda/products/pairs.cuh"

namespace jf::tiles {

// Generated code names a lambda by passing it through this.
template <class Function>
JF_DEVICE Function named(Function function) {
  return function;
}

// Of a condition on some pairs, as far as the intervals of their indices tell.
struct Verdict {
  bool must, may;
};

// Up to 32 neighbouring keys. With none, the sweep is over.
struct Block {
  i64 first;
  int count, stage;
  bool has_holes;
};

// Each warp of a tile does this for itself, and finds the same. Its lanes judge 32 blocks at once.
// Where none of those has a live pair, they go on with intervals that are 32 times as long.
class Finder {
 public:
  JF_DEVICE explicit Finder(Range keys) : first_(keys.start), left_(keys.length()) {}

  JF_DEVICE i64 position() const { return first_; }

  JF_DEVICE Block next(int stage) {
    const Block block{first_, int(min<i64>(left_, kKeys)), stage, false};
    advance(kKeys);
    return block;
  }

  // `judge(least, most)` gives the verdict on an interval of keys.
  template <class Judge>
  JF_DEVICE Block next(int stage, Judge judge) {
    for (int level = 1; !may_ && left_;) {
      const i64 each = i64{1} << 5 * level, own = lane_index() * each;
      Verdict verdict{};
      if (own < left_) verdict = judge(first_ + own, first_ + (min(own + each, left_) - 1));
      const unsigned may = __ballot_sync(kAllLanes, verdict.may);
      must_ = __ballot_sync(kAllLanes, verdict.must);
      if (!may) {
        advance(kWarp * each);
        level = min(level + 1, 8);
      } else if (level > 1) {
        advance((__ffs(may) - 1) * each);
        --level;
      } else {
        may_ = may;
      }
    }
    const int skipped = may_ ? __ffs(may_) - 1 : 0;
    advance(skipped * kKeys);
    Block block = next(stage);
    block.has_holes = !(must_ >> skipped & 1);
    may_ = may_ >> skipped >> 1, must_ = must_ >> skipped >> 1;
    return block;
  }

 private:
  JF_DEVICE void advance(i64 keys) {
    keys = min(keys, left_);
    first_ += keys, left_ -= keys;
  }

  i64 first_, left_;
  unsigned may_ = 0, must_ = 0;  // a bit for each of the next blocks
};

}  // namespace jf::tiles
