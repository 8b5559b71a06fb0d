// Vectors of the random numbers of include/draws.h. See target.h.

// Philox's words lie in the low halves of these lanes, where one instruction multiplies them.
typedef u64 Counters __attribute__((vector_size(JF_WIDTH)));
constexpr int kCounters = JF_WIDTH / 8;

// The first word of each result, with anything above it.
JF_INLINE Counters philox(Counters low, uint32_t key) {
  Counters high = low >> 32;
  JF_UNROLL for (int round = 0; round < kPhiloxRounds; ++round, key += kPhiloxKeyStep) {
#if JF_X86
    Counters product;
    asm("vpmuludq %2, %1, %0" : "=v"(product) : "v"(low), "v"(Counters{} + kPhiloxMultiplier));
#else
    const Counters product = (low & UINT32_MAX) * kPhiloxMultiplier;
#endif
    low = product >> 32 ^ key ^ high;
    high = product;
  }
  return low;
}

template <int... kLane>
JF_INLINE Counters numbered(std::integer_sequence<int, kLane...>) {
  return Counters{u64(kLane * (kLanes / kCounters))...};
}

// Lane k has the number whose counter is `first + k * stride`.
JF_INLINE Vec uniform(u64 key, u64 first, u64 stride) {
  const Counters counters = numbered(std::make_integer_sequence<int, kCounters>{}) * stride + first;
  Counters words = philox(counters, key) & UINT32_MAX;
  if constexpr (kLanes > kCounters) words |= philox(counters + stride, key) << 32;
  const Mask bits = Mask(Bits(words) >> (32 - kDrawnBits));
  return __builtin_convertvector(bits, Vec) * Real(1.0 / (1 << kDrawnBits));
}

// As in include/draws.h.
JF_INLINE Vec round_randomly(Vec value, Vec number, i64 bits) {
  const Vec binade = Vec(Bits(value) & Bits(splat(__builtin_inff())));
  const Vec least = splat(least_binade(bits)), most = splat(0x1p127f);
  const Vec gap = (binade < least ? least : binade < most ? binade : most) * Real(unit_gap(bits));
  const Real whole = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;  // a sum with it has no fraction
  const Vec steps = value / gap, nearest = steps + whole - whole;
  const Vec below = nearest > steps ? nearest - 1 : nearest;
  return (number < steps - below ? below + 1 : below) * gap;
}
