// The language's functions on one target's vectors. See target.h.
//
// A number goes through the same code as a vector, so a value has the same bits wherever a kernel
// computes it. docs/rows.md states the error of each function.

// The coefficients start at the constant one.
template <class... Higher>
JF_INLINE Vec polynomial(Vec x, Real constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

template <class Function, class... Operands>
JF_INLINE Vec lane_by_lane(Function function, Operands... operands) {
  Vec result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(operands[lane]...);
  return result;
}

// Both keep a NaN, and a zero's sign.
JF_INLINE Vec at_most(Vec x, Real limit) {
#if JF_X86
  asm("vminps %0, %1, %0" : "+v"(x) : "v"(splat(limit)));
  return x;
#else
  return splat(limit) < x ? splat(limit) : x;
#endif
}

JF_INLINE Vec at_least(Vec x, Real limit) {
#if JF_X86
  asm("vmaxps %0, %1, %0" : "+v"(x) : "v"(splat(limit)));
  return x;
#else
  return x < splat(limit) ? splat(limit) : x;
#endif
}

#if JF_DOUBLE

#define JF_FROM_LIBM(name)                                              \
  [[gnu::noinline]] inline Vec name(Vec x) {                            \
    return lane_by_lane([](Real number) { return ::name(number); }, x); \
  }
JF_FROM_LIBM(log)
JF_FROM_LIBM(tanh)
JF_FROM_LIBM(erf)
JF_FROM_LIBM(erfc)
JF_FROM_LIBM(log1p)
JF_FROM_LIBM(expm1)
JF_FROM_LIBM(sin)
JF_FROM_LIBM(cos)
#undef JF_FROM_LIBM

JF_INLINE Vec normal_cdf(Vec x) { return erfc(x * -0.7071067811865476) / 2; }

// With x = n ln 2 + r, this is the series of exp(r) times 2 ** n. That power comes in two factors,
// since it may be too large or too small for one double where the result is not.
[[gnu::noinline]] inline Vec exp(Vec x) {
  constexpr Real kRound = 0x1.8p52 + 1023;  // leaves a biased exponent in the sum's last bits
  x = x > 710 ? splat(710) : x < -746 ? splat(-746) : x;
  const Vec n = x * 1.4426950408889634 + kRound - kRound, half = n * 0.5 + kRound;
  const Vec r = x - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33, other = n - (half - kRound);
  const Vec rest =
      polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  return (1 + (r + r * r * rest)) * Vec(Bits(half) << 52) * Vec(Bits(other + kRound) << 52);
}

JF_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

[[gnu::noinline]] inline Vec pow(Vec x, Vec y) {
  return lane_by_lane([](Real base, Real exponent) { return ::pow(base, exponent); }, x, y);
}

#else

#if JF_TUNED
#define JF_FUNCTION JF_INLINE
#else
#define JF_FUNCTION [[gnu::noinline]] inline
#endif

JF_INLINE Vec with_sign_of(Vec sign, Vec x) { return Vec(Bits(x) | (Bits(sign) & 0x80000000)); }

// The polynomials below minimise the greatest error on their intervals.

// The first part of ln 2 has so few bits that its multiples are exact.
constexpr Real kLn2High = 0x1.63p-1f, kLn2Low = -2.12194442e-4f;

// With x = n ln 2 + r, this is 2 exp(r) times 2 ** (n - 1), since 2 ** 128 is no float. At the
// lower limit the second factor is 0, so that no result is subnormal, which would be slow to use.
JF_FUNCTION Vec exp(Vec x) {
  constexpr Real kRound = 0x1.8p23f + 126;  // leaves the biased n - 1 in the sum's last bits
  x = at_least(at_most(x, 89), -87.5f);
  const Vec rounded = fma(x, splat(1.44269502f), splat(kRound)), n = rounded - kRound;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  return Vec(Bits(rounded) << 23) *
         polynomial(r, 2, 2, 0.999999881f, 0.333330423f, 0.083336778f, 0.0167374723f, 0.00276291161f);
}

// With c = r coth(r / 2), exp(r) is (c + r) / (c - r). The sigmoid has to divide anyway, and the
// series of c is short. At the lower limit 2 ** n is 0.
JF_FUNCTION Vec sigmoid(Vec x) {
  constexpr Real kRound = 0x1.8p23f + 127;
  x = at_least(at_most(x, 20), -88);
  const Vec rounded = fma(x, splat(1.44269502f), splat(kRound)), n = rounded - kRound;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  const Vec c = polynomial(r * r, 2, 0.166666254f, -0.00276673329f);
  const Vec above = Vec(Bits(rounded) << 23) * (c + r);
  return above / (above + (c - r));
}

// With x = n ln 2 + r and h = 2 ** (n - 1), this is twice h (exp(r) - 1) + (h - 1 / 2).
JF_FUNCTION Vec expm1(Vec x) {
  constexpr Real kRound = 0x1.8p23f + 126;
  x = at_least(at_most(x, 89), -20);
  const Vec rounded = fma(x, splat(1.44269502f), splat(kRound)), n = rounded - kRound;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x)), h = Vec(Bits(rounded) << 23);
  const Vec rest =
      polynomial(r, 0.49999997f, 0.166665435f, 0.0416672006f, 0.00836655591f, 0.00138826668f);
  return with_sign_of(x, fma(h, fma(r * r, rest, r), h - 0.5f) * 2);
}

constexpr uint32_t kRootOfHalf = 0x3f3504f3;

// The logarithm of 2 ** n (1 + f). With s = f / (2 + f), that is n ln 2 + 2 atanh(s).
JF_INLINE Vec log_of_parts(Mask exponent, Vec f) {
  const Vec n = __builtin_convertvector(exponent, Vec), s = f / (2 + f), z = s * s;
  const Vec rest = z * polynomial(z, 0.666667759f, 0.399774432f, 0.29874599f) - f;  // as 2s = f - sf
  return fma(n, splat(kLn2High), f + fma(s, rest, n * kLn2Low));
}

// `result`, or the logarithm of x if that is not finite.
JF_INLINE Vec unless_log_is_special(Vec x, Vec result) {
  const Vec special = x == 0 ? splat(-HUGE_VALF) : x < 0 ? splat(NAN) : x;
  return ((x > 0) & (x < HUGE_VALF)) ? result : special;
}

JF_FUNCTION Vec log(Vec x) {
  const Mask subnormal = x < 0x1p-126f;
  const Bits above = Bits(subnormal ? x * 0x1p23f : x) - kRootOfHalf;
  const Vec f = Vec((above & 0x7fffff) + kRootOfHalf) - 1;
  return unless_log_is_special(x, log_of_parts((Mask(above) >> 23) - (subnormal & 23), f));
}

// The rounded 1 + x gives only n. Then f is x / 2 ** n + (1 / 2 ** n - 1), which keeps x's last
// bits.
JF_FUNCTION Vec log1p(Vec x) {
  const Bits exponent = (Bits(1 + x) - kRootOfHalf) & 0xff800000;
  const Vec quadruple = Vec(Bits(splat(4)) - exponent);  // 1 / 2 ** 128 is no normal float
  const Vec f = Vec(Bits(x) - exponent) + fma(quadruple, splat(0.25f), splat(-1));
  return unless_log_is_special(1 + x, with_sign_of(x, log_of_parts(Mask(exponent) >> 23, f)));
}

JF_FUNCTION Vec tanh(Vec x) {
  const Vec a = abs(x), z = a * a, far = 1 - 2 / (exp(a + a) + 1);
  const Vec rest = polynomial(z, -0.333332837f, 0.133314908f, -0.0537434965f, 0.0206505787f, -0.00571703678f);
  return with_sign_of(x, a < 0.625f ? fma(a * z, rest, a) : far);
}

// From 1 on, the polynomial is the logarithm of 1 - erf. From 4 on, erf rounds to 1.
JF_FUNCTION Vec erf(Vec x) {
  const Vec a = at_most(abs(x), 4);
  const Vec rest = polynomial(a * a, 0.128379166f, -0.37612626f, 0.112836003f, -0.0268544443f, 0.00518953521f, -0.000802084105f, 7.8891193e-05f);
  const Vec far = 1 - exp(polynomial(a - 1, -1.84960556f, -2.6389668f, -0.84311831f, -0.0415006913f, 0.00989089627f, -0.00182616641f, 0.0001855749f));
  return with_sign_of(x, a < 1 ? fma(a, rest, a) : far);
}

// The share of the normal distribution below x. Its tail is exp(-x * x / 2) times a smooth factor,
// so unlike 1 + erf it keeps its digits for a negative x.
JF_FUNCTION Vec normal_cdf(Vec x) {
  const Vec t = 1 / fma(abs(x), splat(0.4f), splat(1));
  const Vec factor = t * polynomial(t, 0.159672841f, 0.157601684f, 0.150800899f, 0.00644154754f,
                                    0.2227f, -0.34834367f, 0.188143954f, -0.0370172746f);
  const Vec tail = exp(x * x * -0.5f) * factor;
  return x < 0 ? tail : 1 - tail;
}

JF_INLINE bool any_above(Vec x, Real limit) {
#if JF_X86 && JF_WIDTH == 64
  return __builtin_ia32_cmpps512_mask(x, splat(limit), /* greater */ 30, -1,
                                      /* the current rounding */ 4);
#elif JF_X86
  return __builtin_ia32_movmskps256(Vec(x > limit));
#else
  bool found = false;
  for (int lane = 0; lane < kLanes; ++lane) found |= x[lane] > limit;
  return found;
#endif
}

constexpr Real kLargestAngle = 0x1p22f;  // that sine_after() reduces by itself

[[gnu::noinline, gnu::cold]] inline Vec with_large_angles(Vec x, Vec result, bool is_cosine) {
  const auto exact = [=](double angle) { return is_cosine ? ::cos(angle) : ::sin(angle); };
  return abs(x) > kLargestAngle ? lane_by_lane(exact, x) : result;
}

// The sine of x plus 0 or 1 quarter turns, from x = n pi / 2 + r. The digits of x cancel in r, so
// that is computed in doubles, where n times the first part of pi / 2 is exact. All but the last
// choice is the same for sin(x) and cos(x), so a kernel that has both computes it once.
JF_INLINE Vec sine_after(uint32_t quarters, Vec x) {
  using Doubles = VectorOf<double>::Aligned;
  constexpr Real kRound = 0x1.8p23f;  // leaves n in the sum's last bits
  const Doubles wide = __builtin_convertvector(x, Doubles);
  const Vec rounded = __builtin_convertvector(wide * 0.6366197723675814 + double(kRound), Vec);
  const Doubles n = __builtin_convertvector(rounded - kRound, Doubles);
  const Vec r = __builtin_convertvector(wide - n * 0x1.921fb54p0 - n * 0x1.10b4611a62633p-30, Vec);
  const Vec z = r * r, odd = polynomial(z, -0.166666552f, 0.00833215471f, -0.000195144501f);
  const Vec sine = with_sign_of(r, fma(r * z, odd, r));
  const Vec cosine = polynomial(z, 1, -0.5f, 0.0416666195f, -0.00138866703f, 2.4382487e-05f);
  const Bits quadrant = Bits(rounded) + quarters;
  const Vec result = Vec(Bits((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
  return any_above(abs(x), kLargestAngle) ? with_large_angles(x, result, quarters) : result;
}

JF_FUNCTION Vec sin(Vec x) { return sine_after(0, x); }
JF_FUNCTION Vec cos(Vec x) { return sine_after(1, x); }

// exp(y log |x|), with C's results for negative bases, zeros and infinities.
[[gnu::noinline]] inline Vec pow(Vec x, Vec y) {
  const Vec a = abs(x), b = abs(y), capped = b < 0x1p24f ? b : splat(0x1p24f);
  const Mask truncated = __builtin_convertvector(capped, Mask);  // larger floats are all even
  const Mask whole = __builtin_convertvector(truncated, Vec) == capped;
  const Vec power = ((a == 1) & (y == y)) ? splat(1) : exp(y * log(a));
  const Vec result = (whole & ((truncated & 1) != 0)) ? with_sign_of(x, power) : power;
  const Mask undefined = (x < 0) & (a < HUGE_VALF) & ~whole;
  return ((x == 1) | (y == 0)) ? splat(1) : undefined ? splat(NAN) : result;
}

#undef JF_FUNCTION
#endif

JF_INLINE Vec relu(Vec x) { return at_least(x, 0); }
