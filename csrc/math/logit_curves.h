// The distribution function H of one logit N(M, D), alone or plus a Gumbel variable, and how far
// to each side it matters. math/independent.h integrates products of these.
#pragma once

#include "math/gumbel.h"
#include "math/normal.h"

namespace wg {

// H, 1 - H, and H's first three derivatives. By the heat equation, H's derivatives by M and by D
// are -density and slope / 2.
template <class V>
struct Curve {
  V below, above, density, slope, bend;
};

// What a curve needs of a logit's variance.
template <class V>
struct Width {
  V sigma, inverse, boost;
  V powers[kGumbelDegree];  // of z, in the polynomial that the Gaussian's derivatives add up to
};

// No integral follows a logit further down than this many deviations, where N is 2e-33.
inline constexpr double kReach = 12;

// The logit alone. The largest is the class that leads.
struct Leading {
  static constexpr bool kSoftmax = false;

  template <class V>
  static WG_INLINE Width<V> width(V D) {
    const V sigma = sqrt(D);
    Width<V> out;
    out.sigma = sigma, out.inverse = V(1) / sigma;
    return out;
  }
  // How far below its mean the logit stops mattering.
  template <class V>
  static WG_INLINE V reach(V D, V, V) {
    return V(kReach) * sqrt(D);
  }
  // How far above its mean 1 - H has fallen by `nats`.
  template <class T>
  static WG_INLINE T rise(T D, T nats) {
    return sqrt(2 * D * nats);
  }
  // At x above the mean.
  template <class V, class T>
  static WG_INLINE Curve<V> curve(V x, const Width<T>& width) {
    const V r(width.inverse), z = x * r;
    const Tail<V> tail = normal_tail(abs(z));
    const auto right = z > V(0);
    const V density = tail.density * r, rest = V(1) - tail.mass;
    return {select(right, rest, tail.mass), select(right, tail.mass, rest), density,
            -z * r * density, (z * z - V(1)) * (r * r) * density};
  }
};

// The logit plus a Gumbel variable. A class has the largest sum with the chance E[softmax].
//
// The Gumbel distribution is fitted by one Gaussian, its derivatives, and its sums with exponential
// variables of the rates k = 1 and 2: see tools/fit_gumbel.py. With z the deviations above that
// Gaussian, once D has widened it to sigma, such a sum adds to 1 - H the term
//   exp(k^2 sigma^2 / 2 - k z sigma) N(z - k sigma),
// which keeps the right tail exact, in relative terms. Far to the left, H may come out below 0.
struct Softmax {
  static constexpr bool kSoftmax = true;

  // `boost` is exp(sigma^2). Where that would overflow, the term that takes it is negligible.
  template <class V>
  static WG_INLINE Width<V> width(V D) {
    const V variance = D + V(kGumbelVariance), sigma = sqrt(variance), r = V(1) / sigma;
    Width<V> out;
    out.sigma = sigma, out.inverse = r, out.boost = exp(at_most(variance, V(60)));
    V scale = V(1);
    WG_UNROLL
    for (int n = 0; n < kGumbelDegree; ++n) {
      // The power z^n of He_m is m! / (n! i! (-2)^i), where m = n + 2 i.
      V sum = V(0), inner = scale = scale * r;
      double count = 1;
      WG_UNROLL
      for (int m = n; m < kGumbelDegree; m += 2) {
        sum = sum + V(count * gumbel_hermite(m + 1)) * inner;
        count *= -double((m + 1) * (m + 2)) / (m - n + 2), inner = inner * (r * r);
      }
      out.powers[n] = sum;
    }
    return out;
  }

  // A rare class wins where H exp(-t) peaks, which is D below the mean. The reach goes on until
  // that has fallen by `drop`, as it has at `quiet_reach` for D = 0.
  template <class V>
  static WG_INLINE V reach(V D, V drop, V quiet_reach) {
    return sqrt(square(quiet_reach) + D * at_most(V(3) * drop + V(2.5) * D, V(kReach * kReach)));
  }
  template <class T>
  static WG_INLINE T rise(T D, T nats) {
    return nats > D / 2 ? nats + D / 2 : Leading::rise(D, nats);
  }

  template <class V, class T>
  static WG_INLINE Curve<V> curve(V x, const Width<T>& width) {
    const V r(width.inverse), sigma(width.sigma), z = (x - V(kGumbelMean)) * r;
    const V bell = normal_density(z), power = exp(at_most(sigma * (V(0.5) * sigma - z), V(0)));
    // N(past) times a factor that makes its density `bell`.
    const auto scaled_cdf = [&](V past, V factor) {
      const V tail = bell * mills_ratio(abs(past));
      return select(past > V(0), factor - tail, tail);
    };
    const V first = V(kGumbelFirst) * scaled_cdf(z - sigma, power);
    const V second =
        V(kGumbelSecond) * scaled_cdf(z - sigma - sigma, V(width.boost) * power * power);
    // The polynomial P, and its derivatives over their factorials.
    const V y = at_most(at_least(z, V(-kFarTail)), V(kFarTail));
    V P[4] = {V(width.powers[kGumbelDegree - 1]), V(0), V(0), V(0)};
    WG_UNROLL
    for (int done = 1; done < kGumbelDegree; ++done) {
      WG_UNROLL
      for (int n = 3; n > 0; --n)
        P[n] = n > done ? V(0) : n == done ? P[n - 1] : P[n] * y + P[n - 1];
      P[0] = P[0] * y + V(width.powers[kGumbelDegree - 1 - done]);
    }
    // Minus the derivative of bell f is bell (z f - f'). U and W are P after one and two such
    // steps.
    const V U[3] = {y * P[0] - P[1] + V(gumbel_hermite(0)), y * P[1] + P[0] - V(2) * P[2],
                    y * P[2] + P[1] - V(3) * P[3]};
    const V joint(kGumbelFirst + 2 * kGumbelSecond), scaled = bell * r;
    const V W[2] = {joint - r * (y * U[0] - U[1]), -r * (y * U[1] + U[0] - V(2) * U[2])};
    const V rest = bell * P[0] + first + second, density = scaled * U[0] + first + V(2) * second;
    const V slope = scaled * W[0] - first - V(4) * second;
    const V bend = scaled * (r * (W[1] - y * W[0]) - V(kGumbelFirst + 4 * kGumbelSecond)) + first +
                   V(8) * second;
    const V tail = bell * mills_ratio(abs(z)), body = V(1) - tail;
    const auto right = z > V(0);
    return {select(right, body, tail) - rest, select(right, tail, body) + rest, density, slope,
            bend};
  }
};

// Three numbers, one for each power of s = exp(-t).
template <class V>
struct Powers {
  V at[3];

  static WG_INLINE Powers zero() { return {{V(0), V(0), V(0)}}; }
  static WG_INLINE Powers of(V s) { return {{s, s * s, s * s * s}}; }
  // Minus the derivative by t.
  WG_INLINE Powers rates() const { return {{at[0], V(2) * at[1], V(3) * at[2]}}; }
  WG_INLINE V dot(const Powers& other) const {
    return at[0] * other.at[0] + at[1] * other.at[1] + at[2] * other.at[2];
  }
  WG_INLINE void add(V scale, const Powers& other) {
    WG_UNROLL
    for (int n = 0; n < 3; ++n) at[n] = at[n] + scale * other.at[n];
  }
};

// With a Gumbel variable, H is the Laplace transform of exp(logit) at s. So -log H is a series in
// s, of that lognormal's cumulants. Three terms suffice for a class that is far behind, and one
// with no variance has only the first. The series of many classes add up before any s is chosen.
template <class V>
struct Series {
  V mean, excess;  // E exp(logit), and exp(D) - 1

  WG_INLINE Powers<V> terms() const {
    const V both = excess * mean;
    return {{mean, V(-0.5) * both * mean, both * both * (excess + V(3)) * mean * V(1.0 / 6)}};
  }
  // The terms' derivatives by D. Those by M are their `rates`.
  WG_INLINE Powers<V> by_variance() const {
    const Powers<V> own = terms();
    const V half = V(0.5) * (excess + V(1)) * mean * mean;
    return {{V(0.5) * mean, own.at[1] - half,
             V(1.5) * own.at[2] + half * excess * (excess + V(2)) * mean}};
  }
  // About the ratio of one term to the last at s = 1, raised for a class with a large share.
  WG_INLINE V growth() const {
    return excess * (V(1.5) + V(0.5) * excess) * mean * (V(1) + V(2) * mean);
  }
};

}  // namespace wg
