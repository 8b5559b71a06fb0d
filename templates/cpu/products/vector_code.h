// One target's Multiplier. cpu/simd/targets.h includes this once for each, so it has no guard.

namespace jf::JF_TARGET {
namespace {

using products::Ahead, products::Elements, products::kBand, products::kSide, products::Reduce;
using In = products::Lines<const Real>;
using Out = products::Lines<Real>;
using Strips = products::Strips<Real>;

// AVX-512 has 32 registers, and the others 16.
constexpr int kStrip = kLanes == 16 ? 4 : 2;  // in vectors

JF_INLINE Vec get(const Real* from) { return *reinterpret_cast<const Unaligned<Real>*>(from); }
JF_INLINE void put(Real* to, Vec value) { *reinterpret_cast<Unaligned<Real>*>(to) = value; }

// The sums start anew even if they are added to `c`, so a long one is made in short pieces. They
// start as products, which is faster than as zeros. Adding 0 at the end mends the sign of a zero.
template <int kRows, int kVectors>
JF_INLINE void in_registers(Out c, In a, i64 step, Strips b, int depth, bool adds, Ahead& ahead) {
  Vec sums[kRows][kVectors];
  const auto term = [&](bool is_first) JF_ALWAYS_INLINE {
    Vec row[kVectors];
    JF_EACH(v, kVectors) row[v] = get(b.data + v / kStrip * b.next + v % kStrip * kLanes);
    JF_EACH(r, kRows) {
      const Vec factor = splat(*a[r]);
      JF_EACH(v, kVectors)
      sums[r][v] = is_first ? factor * row[v] : fma(factor, row[v], sums[r][v]);
    }
    a.data += step, b.data += b.stride;
  };
  ahead.advance();
  for (term(true); --depth > 0;) term(false);

  const auto store = [&](bool is_added) JF_ALWAYS_INLINE {
    JF_EACH(r, kRows) {
      JF_EACH(v, kVectors) {
        put(c.data + v * kLanes, sums[r][v] + (is_added ? get(c.data + v * kLanes) : Vec{}));
      }
      c.data += c.stride;
      asm("" : "+r"(c.data));  // or it keeps an address for each vector
    }
  };
  adds ? store(true) : store(false);
}

// Few rows need more vectors to hide the latency.
constexpr int most_vectors(int rows) {
  return kLanes == 16 || !JF_TUNED || rows > 2 ? kStrip : 8 / rows;
}

template <int kRows, int kVectors = most_vectors(kRows)>
JF_INLINE void along_rows(Out c, In a, i64 step, Strips b, int depth, int vectors, bool adds,
                          Ahead& ahead) {
  for (; vectors >= kVectors; vectors -= kVectors) {
    in_registers<kRows, kVectors>(c, a, step, b, depth, adds, ahead);
    c.data += kVectors * kLanes, b.data += kVectors / kStrip * b.next;
  }
  if constexpr (kVectors > 1) {
    along_rows<kRows, kLanes == 16 ? kVectors - 1 : kVectors / 2>(c, a, step, b, depth, vectors,
                                                                  adds, ahead);
  }
}

template <int kRows>
void band(const Out& c, const In& a, i64 step, const Strips& b, int depth, int vectors, bool adds,
          Ahead& ahead) {
  along_rows<kRows>(c, a, step, b, depth, vectors, adds, ahead);
}

void dots(Real* c, const Real* a, In b, int keys, int vectors, bool adds) {
  for (int key = 0; key < keys; key += kLanes) {
    Vec sums[kLanes];
    const Real* rows[kLanes];
    JF_EACH(k, kLanes) sums[k] = Vec{}, rows[k] = b[jf::min(key + k, keys - 1)];
    for (int at = 0; at < vectors * kLanes; at += kLanes) {
      JF_EACH(k, kLanes) sums[k] = fma(get(a + at), get(rows[k] + at), sums[k]);
    }
    const Vec found = across_lanes<Sum, kLanes>(sums);
    put(c + key, adds ? get(c + key) + found : found);
  }
}

// A transposition takes the cheap shuffles first, which stay within 16 bytes.
constexpr int kNear = 16 / sizeof(Real);

template <int kHalf, int... kLane>
JF_INLINE Vec interleaved(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return JF_SHUFFLE(
      a, b,
      (kLane / kNear * kNear + kHalf * kNear / 2 + kLane % kNear / 2 + kLane % 2 * kLanes)...);
}

template <int kRun, int kHalf, int... kLane>
JF_INLINE Vec exchanged(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return JF_SHUFFLE(a, b, (kLane + kHalf * kRun + (kLane & kRun ? kLanes - kRun : 0))...);
}

template <int kRun = 1>
JF_INLINE void transpose_square(Vec* rows) {
  if constexpr (kRun < kLanes) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    Vec old[kLanes];
    JF_EACH(k, kLanes) old[k] = rows[k];
    JF_EACH(k, kLanes) {
      if constexpr (kRun < kNear) {
        const Vec* pair = old + k / kNear * kNear + k % kNear / 2;
        rows[k] = k % 2 ? interleaved<1>(pair[0], pair[kNear / 2], lanes)
                        : interleaved<0>(pair[0], pair[kNear / 2], lanes);
      } else {
        rows[k] = k & kRun ? exchanged<kRun, 1>(old[k & ~kRun], old[k], lanes)
                           : exchanged<kRun, 0>(old[k], old[k | kRun], lanes);
      }
    }
    transpose_square<2 * kRun>(rows);
  }
}

void transpose(Out to, In from, int row_vectors, int column_vectors) {
  for (int row = 0; row < row_vectors * kLanes; row += kLanes) {
    for (int column = 0; column < column_vectors * kLanes; column += kLanes) {
      Vec square[kLanes];
      JF_EACH(k, kLanes) square[k] = get(from[row + k] + column);
      transpose_square(square);
      JF_EACH(k, kLanes) put(to[column + k] + row, square[k]);
    }
  }
}

JF_INLINE Floats<AnyFloat> floats_of(Elements elements) {
  Tensor tensor = {};
  tensor.data = elements.data, tensor.dtype = elements.dtype;
  return tensor;
}

// x - x is NaN unless x is finite, and else has no bit set.
JF_INLINE Bits flaws(Vec x) { return Bits(x - x); }

JF_INLINE bool has_none(Bits found) {
  Vec whole = Vec(found);
  return across_lanes<Sum, 1>(&whole)[0] == 0;
}

JF_FLATTEN bool read_rows(Out to, Elements from, i64 rows, i64 columns) {
  const Floats<AnyFloat> tensor = floats_of(from);
  Bits found = {};
  const auto copied = [&](auto vectors) JF_ALWAYS_INLINE {
    const In own = {reinterpret_cast<const Real*>(from.data) + from.first, from.stride};
    for (i64 row = 0; row < rows; ++row) {
      Vec numbers[vectors];
      JF_EACH(v, vectors) numbers[v] = get(own[row] + v * kLanes);
      JF_EACH(v, vectors) put(to[row] + v * kLanes, numbers[v]), found |= flaws(numbers[v]);
    }
    return has_none(found);
  };
  if (JF_TUNED && from.dtype == dtype_of<Real>()) {
    if (columns == kStrip * kLanes) return copied(std::integral_constant<int, kStrip>{});
    if (columns == kSide) return copied(std::integral_constant<int, kSide / kLanes>{});
  }
  for (i64 row = 0, start = from.first; row < rows; ++row, start += from.stride) {
    for_columns(columns, [&](auto lanes) JF_LAMBDA {
      const Vec numbers = tensor.load(start, lanes);
      put(to[row] + lanes.at, numbers);
      found |= flaws(numbers);
    });
  }
  return has_none(found);
}

JF_FLATTEN void write_rows(Elements to, In from, i64 rows, i64 columns) {
  const Floats<AnyFloat> tensor = floats_of(to);
  for (i64 row = 0, start = to.first; row < rows; ++row, start += to.stride) {
    for_columns(columns, [&](auto lanes)
                             JF_LAMBDA { tensor.store(start, lanes, get(from[row] + lanes.at)); });
  }
}

void add(Out to, In from, i64 rows, i64 columns, Real factor) {
  for (i64 row = 0; row < rows; ++row) {
    Real* const sums = to[row];
    const Real* const terms = from[row];
    i64 at = 0;
    for (; at + kLanes <= columns; at += kLanes)
      put(sums + at, get(sums + at) + factor * get(terms + at));
    for (; at < columns; ++at) sums[at] += factor * terms[at];
  }
}

bool is_finite(In from, int rows, int columns) {
  Bits found = {};
  for (int row = 0; row < rows; ++row) {
    const Real* const numbers = from[row];
    int at = 0;
    for (; at + kLanes <= columns; at += kLanes) found |= flaws(get(numbers + at));
    for (; at < columns; ++at) found |= flaws(splat(numbers[at]));
  }
  return has_none(found);
}

template <int... kLane>
JF_INLINE Mask dead_lanes(u64 bits, int first, std::integer_sequence<int, kLane...>) {
  return ((Bits{} + uint32_t(bits)) & Bits{1u << kLane...} << first) == 0;
}

// For the lanes whose bits start at `first`, which is below 32.
JF_INLINE Vec where(u64 bits, int first, Vec live, Real otherwise) {
  return dead_lanes(bits, first, std::make_integer_sequence<int, kLanes>{}) ? splat(otherwise)
                                                                            : live;
}

// A loop over just the dead vectors would often be mispredicted.
void blank(Real* rows, const u64* live, int count, u64 all) {
  for (int row = 0; row < count; ++row, rows += kSide) {
    const u64 kept = live[row] | ~all;
    if (!~kept) continue;
    JF_EACH(v, kSide / kLanes) {
      put(rows + v * kLanes,
          where(kept >> (v * kLanes & 32), v * kLanes % 32, get(rows + v * kLanes), -0.0));
    }
  }
}

template <class Reducer>
void reduce_with(double* totals, const Real* rows, const u64* live, int count) {
  for (int row = 0; row < count; ++row, rows += kSide) {
    const u64 bits = live[row];
    if (!bits) continue;
    Vec total = splat(Reducer::kIdentity);
    if (~bits) {
      const int last = bit_width(bits);
      for (int at = __builtin_ctzll(bits) & -kLanes; at < last; at += kLanes) {
        total = Reducer::combine(total, where(bits >> at, 0, get(rows + at), Reducer::kIdentity));
      }
    } else {
      Vec other = get(rows + kLanes);
      total = get(rows);
      for (int at = 2 * kLanes; at < kSide; at += 2 * kLanes) {
        total = Reducer::combine(total, get(rows + at));
        other = Reducer::combine(other, get(rows + at + kLanes));
      }
      total = Reducer::combine(total, other);
    }
    totals[row] = Reducer::combine(totals[row], double(across_lanes<Reducer, 1>(&total)[0]));
  }
}

void reduce(Reduce how, double* totals, const Real* rows, const u64* live, int count) {
  if (how == Reduce::Sum) return reduce_with<Sum>(totals, rows, live, count);
  (how == Reduce::Max ? reduce_with<Max> : reduce_with<Min>)(totals, rows, live, count);
}

}  // namespace

const products::Multiplier<Real> kMultiplier = {
    kLanes,
    kStrip* kLanes,
    {band<1>, band<2>, band<3>, band<4>, band<5>, band<6>},
    dots,
    transpose,
    read_rows,
    write_rows,
    add,
    is_finite,
    blank,
    reduce};

}  // namespace jf::JF_TARGET
