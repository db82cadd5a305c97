// The standard normal distribution: density d, distribution function N, and N's inverse.
#pragma once

#include "math/coefficients.h"

namespace wg {

inline constexpr double kPi = 3.141592653589793;
inline constexpr double kSqrt2 = 1.4142135623730951;
inline constexpr double kInvSqrt2Pi = 0.3989422804014327;
inline constexpr double kLogSqrt2Pi = 0.9189385332046728;
inline constexpr double kLog2 = 0.6931471805599453;
// This many deviations out, d and the tail of N are zero even in float64.
inline constexpr double kFarTail = 40;
// On a wrong row, log P's slope by the covariance grows as its inverse square. A row of slopes that
// would pass this is shortened, which leaves room for the sums of the layers below.
template <class T>
inline constexpr double kLargestSlope = is_single<T> ? 0x1p120 : 0x1p1016;

template <class V>
WG_INLINE V normal_density(V t) {
  return V(kInvSqrt2Pi) * exp(V(-0.5) * t * t);
}

// N(-t) / d(t) for a finite t >= 0, to full relative precision.
template <class V>
WG_INLINE V mills_ratio(V t) {
  const V r = V(1) / (t + V(3));
  return r * mills_polynomial(V(1) - V(6) * r);
}

template <class V>
struct Tail {
  V density, mass;  // d(t) and N(-t)
};

template <class V>
WG_INLINE Tail<V> normal_tail(V t) {
  const V density = normal_density(t);
  return {density, density * mills_ratio(t)};
}

template <class V>
WG_INLINE V normal_cdf(V z) {
  const V mass = normal_tail(at_most(abs(z), V(kFarTail))).mass;
  return select(z > V(0), V(1) - mass, mass);
}

template <class V>
WG_INLINE V error_function(V x) {
  const V far = V(1) - V(2) * normal_tail(at_most(V(kSqrt2) * abs(x), V(kFarTail))).mass;
  return select(abs(x) < V(0.5), x * erf_polynomial(x * x), select(x > V(0), far, -far));
}

template <class V>
struct LogCdf {
  V value, slope;  // log N(z), and its derivative d(z) / N(z)
};

template <class V>
WG_INLINE LogCdf<V> normal_log_cdf(V z) {
  const auto above = z > V(0);
  const V t = at_most(abs(z), V(is_single<V> ? 1e18 : 1e150));  // t^2 stays finite
  const V ratio = mills_ratio(t), density = normal_density(t), mass = density * ratio;
  const V argument = select(above, V(1) - mass, ratio), inverse = V(1) / argument;
  // Above zero, the addend restores what rounding 1 - mass lost.
  const V rest =
      select(above, ((V(1) - argument) - mass) * inverse, V(-0.5) * t * t - V(kLogSqrt2Pi));
  return {log(argument) + rest, select(above, density * inverse, inverse)};
}

template <class V>
struct Quantile {
  V value, slope;  // z, and its derivative by log N(z), which is N(z) / d(z)
};

// The z with log N(z) = log_p < 0: a fitted guess in the nearer tail, then Halley's method.
template <class V>
WG_INLINE Quantile<V> normal_quantile(V log_p) {
  const auto lower = log_p < V(-kLog2);
  const V complement = -expm1(log_p);
  const V log_tail = select(lower, log_p, log(complement));
  const V s = sqrt(V(-2) * log_tail), r = V(1) / sqrt(s);
  V t = s - r * quantile_polynomial(r), ratio = V(0);
  for (int i = 0; i < (is_single<V> ? 1 : 2); ++i) {
    ratio = mills_ratio(t);
    const V newton = ratio * (log(ratio) - V(kLogSqrt2Pi) - V(0.5) * t * t - log_tail);
    const V curvature = V(1) / ratio - t;
    // Far out, the guess is already as good as rounding allows, and the residual is noise.
    const V step = select(s < V(is_single<V> ? 300 : 1e6),
                          newton * (V(1) - V(0.5) * newton * curvature), V(0));
    t = t + step;
    ratio = ratio * (V(1) - step * curvature);
  }
  return {select(lower, -t, t), select(lower, ratio, ratio * (V(1) - complement) / complement)};
}

}  // namespace wg
