// A number for each query, from all of its live pairs.
#pragma once

#include "cuda/products/pairs.cuh"

namespace jf::tiles {

template <class Reducer, class T>
JF_DEVICE T over_quad(T own) {
  JF_EACH(bit, 2) own = Reducer::of(own, __shfl_xor_sync(kAllLanes, own, 1 << bit));
  return own;
}

// Until the sweep ends, a thread has only the share of its own keys.
template <class Format, class How>
class Reduction {
  using Reducer = std::conditional_t<std::is_same_v<How, teams::Max>, typename Format::Max, How>;

 public:
  using Real = typename Format::Real;

  JF_DEVICE void take(Pairs<Real>& terms, const Live& live) {
    live.mask(terms, kIdentity);
    Real own[2];
    JF_EACH(k, kOwn) {
      Real& so_far = own[half_of(k)];
      so_far = k == 2 * half_of(k) ? terms[k] : Reducer::of(so_far, terms[k]);
    }
    JF_EACH(half, 2) totals_[half] = Reducer::of(totals_[half], Total(own[half]));
  }

  JF_DEVICE void scale(Real upper, Real lower) { totals_[0] *= upper, totals_[1] *= lower; }

  JF_DEVICE void merge() { JF_EACH(half, 2) totals_[half] = over_quad<Reducer>(totals_[half]); }

  JF_DEVICE void finish(const Numbers<Real, false>& to) {
    merge();
    __syncwarp();
    if (lane_in_quad() == 0) JF_EACH(half, 2) to.in_pair(2 * half) = Real(totals_[half]);
    __syncwarp();
  }

 protected:
  static constexpr bool kSums = std::is_same_v<How, teams::Sum>;
  static constexpr Real kIdentity = kSums                             ? 0
                                    : std::is_same_v<How, teams::Max> ? -INFINITY
                                                                      : INFINITY;
  using Total = std::conditional_t<kSums, typename Format::Total, Real>;

  Total totals_[2] = {kIdentity, kIdentity};
};

// The maximum of a softmax, in the same sweep as the sums of `exp(term - maximum)`. Those have a
// stand-in for it: the greatest term at the time when one last passed that by more than the
// format's headroom. Only then are they scaled down, and at the end.
template <class Format>
class RunningMax : public Reduction<Format, teams::Max> {
 public:
  using Real = typename Format::Real;

  template <class... Sums>
  JF_DEVICE void take(Pairs<Real>& terms, const Live& live, Sums&... sums) {
    Reduction<Format, teams::Max>::take(terms, live);
    if (!__any_sync(kAllLanes, rises(0) || rises(1))) return;
    const auto factors = catch_up(false);
    (sums.scale(factors[0], factors[1]), ...);
  }

  // While all terms are -inf, they count as nothing.
  JF_DEVICE Real in_pair(int k) const {
    const Real most = stand_ins_[half_of(k)];
    return most == -INFINITY ? 0 : most;
  }

  // If they were -inf to the end, each `term - maximum` is NaN.
  template <class... Sums>
  JF_DEVICE void settle(Seen seen, Sums&... sums) {
    auto factors = catch_up(true);
    JF_EACH(half, 2) if (seen[half] && stand_ins_[half] == -INFINITY) factors[half] = NAN;
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1))
      (sums.scale(factors[0], factors[1]), ...);
  }

 private:
  JF_DEVICE bool rises(int half) const {
    return this->totals_[half] - stand_ins_[half] > Format::kHeadroom;
  }

  // A query's stand-in follows from its own terms alone, as those of the warp's others may be junk.
  JF_DEVICE teams::Row<Real, 2> catch_up(bool is_last) {
    this->merge();
    teams::Row<Real, 2> factors;
    JF_EACH(half, 2) {
      const Real before = stand_ins_[half];
      if (is_last || rises(half)) stand_ins_[half] = this->totals_[half];
      factors[half] = stand_ins_[half] == before ? 1 : Format::exp(before - stand_ins_[half]);
    }
    return factors;
  }

  Real stand_ins_[2] = {-INFINITY, -INFINITY};
};

}  // namespace jf::tiles
