#include "cpu/products/group.h"

#include <new>

#include "cpu/simd/elements.h"

namespace jf::products {
namespace {

constexpr i64 kLargestCopy = 1 << 18;  // of a box that is not one run, in elements
constexpr i64 kShortestRound = 256;    // of tiles, after which their sums are set aside in doubles

}  // namespace

template <class Real>
void KeySums<Real>::add(const KeyBlock& block, Panel<Real> terms, Real factor, i64 width,
                        std::initializer_list<i64> indices, int key_index) const {
  if (width <= 0) return;
  Real* first = data_;
  for (int dim = 0; dim < dims_; ++dim)
    first += (indices.begin()[dim] - box_[dim].start) * strides_[dim];
  const Lines<Real> sums = {first, strides_[key_index]};
  for_runs(block.keys, 0, [&](i64 start, i64 stop) {
    code_->add(sums.at(start, 0), terms.from(block.first + start), stop - start, width, factor);
  });
}

template <class Real>
template <class Use>
void KeySums<Real>::for_lines(Use use, int dim, i64 own, i64 position) const {
  if (dim == split_dims_) {
    for (int rest = dim; rest < dims_; ++rest)
      position = position * box_[rest].size + box_[rest].start;
    return use(data_ + own, position, run_);
  }
  for (i64 index = box_[dim].start; index < box_[dim].stop; ++index, own += strides_[dim])
    for_lines(use, dim + 1, own, position * box_[dim].size + index);
}

template <class Real>
const KeySums<Real>* Group<Real>::sums(int slot, const Tensor& target,
                                       std::initializer_list<Extent> box) {
  KeySums<Real>& own = *new (worker_.table<KeySums<Real>>(slot, 0, 1).data) KeySums<Real>;
  own.code_ = &code_, own.target_ = target, own.dims_ = 0, own.slot_ = slot + 2;
  own.size_ = target.numel() > 0;
  for (Extent extent : box) {  // an index that no live pair has was not checked
    extent.stop = min(extent.stop, extent.size), extent.start = max<i64>(extent.start, 0);
    own.size_ *= extent.start < extent.stop ? extent.stop - extent.start : 0;
    own.box_[own.dims_++] = extent;
  }
  if (own.size_ == 0) return &own;

  const auto count = [&](int dim) { return own.box_[dim].stop - own.box_[dim].start; };
  own.split_dims_ = own.dims_, own.run_ = 1;
  for (bool is_whole = true; is_whole && own.split_dims_ > 0;) {
    const int dim = --own.split_dims_;
    own.run_ *= count(dim), is_whole = count(dim) == own.box_[dim].size;
  }
  own.in_place_ =
      target.dtype == dtype_of<Real>() && (own.run_ == own.size_ || own.size_ > kLargestCopy);
  i64 stride = 1, corner = 0;
  for (int dim = own.dims_ - 1; dim >= 0; --dim) {
    own.strides_[dim] = stride, corner += own.box_[dim].start * stride;
    stride *= own.in_place_ ? own.box_[dim].size : count(dim);
  }
  if (own.in_place_) {
    own.data_ = target.as<Real>() + corner;
    own.for_lines([](Real* sums, i64, i64 run) { memset(sums, 0, run * sizeof(Real)); });
  } else {
    own.data_ = worker_.table<Real>(slot + 1, 0, own.size_).data;
    memset(own.data_, 0, own.size_ * sizeof(Real));
  }
  own.next_ = sums_;
  return sums_ = &own;
}

template <class Real>
void Group<Real>::add(i64 start, i64 stop, std::initializer_list<i64> item) {
  if (start >= stop) return;
  const i64 count = stop - start, tiles = count <= queries_ ? 1 : ceil_div(count, queries_);
  const i64 each = tiles == 1 ? count : ceil_div(ceil_div(count, tiles), kBand) * kBand;
  items_ = worker_.growing<i64>(slot_, saturating_mul(tiles_ + tiles, stride_));
  for (i64 last; start < stop; start = last) {
    i64* own = items_ + tiles_++ * stride_;
    *own++ = start, *own++ = last = start + min(stop - start, each);
    for (const i64 value : item) *own++ = value;
  }
}

// Tiles are taken in order, so a tile waits only for those that some worker has begun.
template <class Real>
void Group<Real>::share(Body body, i64 first, i64 last) {
  using Progress = std::atomic<i64>;
  Progress* const progress = worker_.table<Progress>(slot_ + 1, first - 1, last).data + 1;
  for (i64 tile = -1; tile < last - first; ++tile)
    new (progress + tile) Progress(tile < 0 ? INT64_MAX : -1);
  std::atomic<i64> next{first};
  worker_.share(first, last, 1, [&](Worker& worker, i64, i64) {
    for (i64 number; (number = next++) < last;) {
      Progress* const own = progress + (number - first);
      try {
        const i64 then = heads_ ? number : number + 1 < tiles_ ? number + 1 : 0;
        const Tile<Real> tile(worker, slot_ + 2, code_, items_ + number * stride_, own,
                              items_[then * stride_]);
        body(worker, tile);
        if (sums_) tile.await_all();
        own->store(INT64_MAX, std::memory_order_release);
      } catch (const std::bad_alloc&) {
        *own = INT64_MAX;
        throw;
      }
    }
  });
}

template <class Real>
void Group<Real>::run_tiles(Body body) {
  i64 round = sums_ ? kShortestRound : tiles_;
  for (const auto* own = sums_; own; own = own->next_) round = max(round, own->size_ >> 12);
  for (i64 first = 0; first < tiles_; first += round) {
    const i64 last = min(first + round, tiles_);
    share(body, first, last);
    for (const auto* own = sums_; own && tiles_ > round; own = own->next_) {
      double* totals = worker_.table<double>(own->slot_, 0, own->size_).data;
      own->for_lines([&](Real* sums, i64, i64 run) {
        for (i64 k = 0; k < run; ++k, ++totals) {
          *totals = (first ? *totals : 0) + sums[k];
          sums[k] = last == tiles_ ? Real(*totals) : 0;
        }
      });
    }
  }
  for (const auto* own = sums_; own; own = own->next_) {
    if (own->in_place_) continue;
    const Tensor& target = own->target_;
    own->for_lines([&](Real* sums, i64 position, i64 run) {
      if (target.dtype != DType::Float64 || sizeof(Real) == 8)
        return code_.write({target.data, target.dtype, position, 0}, {sums, 0}, 1, run);
      for (i64 k = 0; k < run; ++k) target.as<double>()[position + k] = sums[k];
    });
  }
}

template class KeySums<float>;
template class KeySums<double>;
template class Group<float>;
template class Group<double>;

}  // namespace jf::products
