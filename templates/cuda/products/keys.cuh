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

// What stands for the judge and the test of keys that are all live.
struct AllLive {};

// Each warp of a tile does this for itself, and finds the same. Its lanes judge 32 blocks at once.
// Where none of those has a live pair, they go on with intervals that are 32 times as long.
//
// `judge(least, most)` gives the verdict on an interval of keys.
template <class Judge>
class Finder {
 public:
  static constexpr bool kHasTest = !std::is_same_v<Judge, AllLive>;

  JF_DEVICE explicit Finder(Range keys)
      : first_(u64(keys.start) - kJudged), left_(keys.length() + kJudged) {}

  // Goes on to the next block, or to the first.
  JF_DEVICE void step(Judge judge) {
    if (may_ &= may_ - 1) return;
    advance(kJudged);
    if constexpr (kHasTest) {
      find_some(judge);
    } else {
      may_ = __ballot_sync(kAllLanes, lane_index() * kKeys < left_);
    }
  }

  // A sweep asks again after its products, so that the answer takes no registers during them.
  JF_DEVICE Block block(int stage) const {
    const unsigned may = opaque(may_), own = may & -may;
    const int skipped = __popc(own - 1) * kKeys;
    const int count = min(int(min<i64>(left_, kJudged)) - skipped, kKeys);
    return {i64(first_ + skipped), max(count, 0), stage, kHasTest && !(must_ & own)};
  }

 private:
  static constexpr int kJudged = kWarp * kKeys;

  JF_DEVICE void find_some(Judge judge) {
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
  }

  JF_DEVICE void advance(i64 keys) {
    keys = min(keys, left_);
    first_ += keys, left_ -= keys;
  }

  u64 first_;
  i64 left_;
  unsigned may_ = 0, must_ = 0;  // a bit for each of 32 blocks; in `may_`, none for past ones
};

}  // namespace jf::tiles
