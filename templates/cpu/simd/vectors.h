// The vectors of one target. See target.h.
//
// Assembly stands in for <immintrin.h>, which takes longer to parse than a kernel to compile.

constexpr int kLanes = JF_WIDTH / sizeof(Real);

template <class T>
struct VectorOf {
  typedef T Aligned __attribute__((vector_size(kLanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(kLanes * sizeof(T)), aligned(sizeof(T))));
};

using Vec = VectorOf<Real>::Aligned;
using Mask = decltype(Vec{} < Vec{});
using Bits = VectorOf<std::conditional_t<sizeof(Real) == 4, uint32_t, u64>>::Aligned;
using Halves = VectorOf<uint16_t>::Aligned;

JF_INLINE Vec splat(Real value) { return value - Vec{}; }  // a sum would lose the sign of -0
JF_INLINE Mask splat_mask(bool value) { return Mask{} - value; }

JF_INLINE Mask lanes_below(int count) {
  alignas(64) static constexpr Real kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
  return *reinterpret_cast<const Vec*>(kNumbers) < splat(count);
}

// Where a vector is in a row or a table. A Part has only its first `count` lanes, at least one.
struct Whole {
  static constexpr int count = kLanes;
  i64 at;
};
struct Part {
  i64 at;
  int count;
  Mask mask;
};

JF_INLINE Part part(i64 at, i64 count) { return {at, int(count), lanes_below(count)}; }

JF_INLINE Vec within(Whole, Vec inside, Vec) { return inside; }
JF_INLINE Vec within(Part lanes, Vec inside, Vec outside) { return lanes.mask ? inside : outside; }

// A vector that is `offset` elements into a run. Addresses that differ by a constant share a
// register.
struct InRun : Whole {
  i64 run;
  int offset;
};

// Vectors of a row, few enough to be kept in registers: two runs, which may overlap.
template <int kVectors>
struct Block {
  static constexpr int kSize = kVectors, kRun = kVectors / 2;
  i64 runs[2];

  JF_INLINE InRun operator[](int k) const {
    const int offset = k % kRun * kLanes;
    return {{runs[k / kRun] + offset}, runs[k / kRun], offset};
  }
};

struct SmallBlock {
  static constexpr int kSize = 1;
  Part lanes;

  JF_INLINE Part operator[](int) const { return lanes; }
};

// a * b + c, rounded once where the target can.
JF_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif JF_X86 && JF_WIDTH == 64
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, /* the current rounding */ 4);
#elif JF_X86
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(JF_FEATURES)
  return __builtin_ia32_vfmaddpd256(a, b, c);
#else
  return a * b + c;
#endif
}

JF_INLINE Vec sqrt(Vec x) {
#if JF_X86
  asm("vsqrtps %0, %0" : "+v"(x));
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = ::sqrt(x[lane]);
#endif
  return x;
}

JF_INLINE Vec abs(Vec x) { return Vec(Bits(x) & ~Bits(splat(-0.0))); }
JF_INLINE Vec sign(Vec x) { return x > 0 ? splat(1) : x < 0 ? splat(-1) : splat(0); }

// The ways to combine terms, for numbers and for vectors. Max and Min keep a NaN.

template <class Reducer>
struct Merging {
  template <class T>
  static void merge(void* total, const void* part, i64 bytes) {
    T* const to = static_cast<T*>(total);
    const T* const from = static_cast<const T*>(part);
    for (u64 k = 0; k < bytes / sizeof(T); ++k) to[k] = Reducer::combine(to[k], from[k]);
  }
};

struct Sum : Merging<Sum> {
  static constexpr Real kIdentity = 0;

  template <class T>
  JF_INLINE static T combine(T total, T term) {
    return total + term;
  }
};

// `best` is already NaN if the total was.
template <class T>
JF_INLINE T unless_nan(T best, T term) {
  if constexpr (std::is_arithmetic_v<T>) {
    return term != term ? term : best;
  } else {
    return T(decltype(term != term)(best) | (term != term));  // all ones are a NaN
  }
}

struct Max : Merging<Max> {
  static constexpr Real kIdentity = -HUGE_VAL;

  template <class T>
  JF_INLINE static T combine(T total, T term) {
    return unless_nan<T>(total < term ? term : total, term);
  }
};

struct Min : Merging<Min> {
  static constexpr Real kIdentity = HUGE_VAL;

  template <class T>
  JF_INLINE static T combine(T total, T term) {
    return unless_nan<T>(term < total ? term : total, term);
  }
};

JF_INLINE Vec min(Vec a, Vec b) { return Min::combine(a, b); }
JF_INLINE Vec max(Vec a, Vec b) { return Max::combine(a, b); }

// The lanes of `a` and then `b` are runs of kRun. Combines the two halves of each run.
template <class Reducer, int kRun, int... kLane>
JF_INLINE Vec halve(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  constexpr int kHalf = kRun / 2;
  return Reducer::combine(JF_SHUFFLE(a, b, (kLane + kLane / kHalf * kHalf)...),
                          JF_SHUFFLE(a, b, (kLane + kLane / kHalf * kHalf + kHalf)...));
}

// Lane k of the result combines the lanes of vector k, in an order that does not depend on kCount.
template <class Reducer, int kCount, int kRun = kLanes>
JF_INLINE Vec across_lanes(Vec* vectors) {
  if constexpr (kRun == 1) {
    return vectors[0];
  } else {
    constexpr int kNext = (kCount + 1) / 2;
    JF_UNROLL for (int k = 0; k < kNext; ++k) {
      vectors[k] = halve<Reducer, kRun>(vectors[2 * k], vectors[2 * k + (kCount > 1)],
                                        std::make_integer_sequence<int, kLanes>{});
    }
    return across_lanes<Reducer, kNext, kRun / 2>(vectors);
  }
}
