#include "cuda/reduce.cuh"
#include "cuda/segment_sum.cuh"

namespace jf {
namespace {

template <class T>
struct RowReducer {
  using Sums = DataSum<T>;
  struct State {};

  T* target;
  const T* source;
  Segments segments;
  i64 width;
  int overflow;

  JF_DEVICE State prepare() const { return {}; }

  JF_DEVICE bool add(Context&, State, Sums& sums, i64 segment, i64 column, i64 element) const {
    sums.add(
        source[(segments.froms[segment] + element - segments.starts[segment]) * width + column]);
    return true;
  }

  JF_DEVICE bool finish(Context& context, State, const Sums& sums, i64 segment, i64 column) const {
    return store_sum(target[segment * width + column], sums) || context.fail(overflow, segment);
  }
};

}  // namespace

void sum_segments(Device& device, const Segments& segments, const Move& move, int overflow) {
  among_numbers(move.source).choose([&](auto number) {
    using T = decltype(number);
    const RowReducer<T> reducer{move.target.as<T>(), move.source.as<T>(), segments,
                                move.source.width, overflow};
    reduce(device, reducer, {segments.starts, segments.count, move.source.rows}, move.source.width);
  });
}

}  // namespace jf
