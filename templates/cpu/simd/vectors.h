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

// Neighbouring vectors of a row, few enough to be kept in registers.
template <int kVectors, class Lanes>
struct Block {
  static constexpr int kSize = kVectors;
  Lanes first;

  JF_INLINE Lanes operator[](int vector) const {
    Lanes lanes = first;
    lanes.at += vector * kLanes;
    return lanes;
  }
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

JF_INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }
JF_INLINE Vec max(Vec a, Vec b) { return a < b ? b : a; }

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

// Combines the two halves of the lanes, and so on.
template <class Reducer, class Lanes>
JF_INLINE Real across_lanes(Lanes x) {
  if constexpr (sizeof(x) == 2 * sizeof(Real)) {
    return Reducer::template combine<Real>(x[0], x[1]);
  } else {
    typedef Real Narrow __attribute__((vector_size(sizeof(x) / 2)));
    Narrow halves[2];
    memcpy(halves, &x, sizeof(x));
    return across_lanes<Reducer>(Reducer::combine(halves[0], halves[1]));
  }
}
