// The distribution function H of one logit N(M, D), alone or plus a Gumbel variable, and how far
// to each side it matters. math/independent.h integrates products of these.
#pragma once

#include "math/gumbel_mixture.h"
#include "math/normal.h"

namespace wg {

// H, 1 - H, and H's first three derivatives. By the heat equation, H's derivatives by M and by D
// are -density and slope / 2.
template <class V>
struct Curve {
  V below, above, density, slope, bend;
};

// No integral follows a logit further down than this many deviations, where N is 2e-33.
inline constexpr double kReach = 12;

// The logit alone. The largest is the class that leads.
struct Leading {
  static constexpr bool kSoftmax = false;
  static constexpr int kWidths = 1;

  static WG_INLINE constexpr double added_variance(int) { return 0; }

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
  // At x above the mean. inverse(i) is (D + added_variance(i))^(-1/2).
  template <class V, class T, class Inverse>
  static WG_INLINE Curve<V> curve(V x, T, Inverse inverse) {
    const V r(inverse(0)), z = x * r;
    const Tail<V> tail = normal_tail(abs(z));
    const auto right = z > V(0);
    const V density = tail.density * r, rest = V(1) - tail.mass;
    return {select(right, rest, tail.mass), select(right, tail.mass, rest), density,
            -z * r * density, (z * z - V(1)) * (r * r) * density};
  }
};

// The logit plus a Gumbel variable. A class has the largest sum with the chance E[softmax].
//
// A Gumbel variable is an exponential one plus -log Gamma(2), for which a few Gaussians stand. With
// z the deviations above one of those, widened to sigma by D, its part of the density is
//   exp(sigma^2 / 2 - z sigma) N(z - sigma),
// and of H it is N(z) less that. The exponential keeps the tail exact, in relative terms.
struct Softmax {
  static constexpr bool kSoftmax = true;
  static constexpr int kWidths = kGumbelComponents;

  static WG_INLINE constexpr double added_variance(int i) { return gumbel_component(i).variance; }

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

  template <class V, class T, class Inverse>
  static WG_INLINE Curve<V> curve(V x, T D, Inverse inverse) {
    V tails = V(0), weight_ahead = V(0), sides = V(0), tail_height = V(0);
    V normal = V(0), normal_slope = V(0);  // the Gaussians' own density, and its derivative
    T all_weight = 0;
    WG_UNROLL
    for (int i = 0; i < kWidths; ++i) {
      const GumbelComponent part = gumbel_component(i);
      const T r = inverse(i), sigma = (D + T(part.variance)) * r;
      const V z = (x - V(part.mean)) * V(r), past = z - V(sigma);
      const V density = V(part.weight * kInvSqrt2Pi) * exp(V(-0.5) * z * z);
      const V tail = density * mills_ratio(abs(z)), side = density * mills_ratio(abs(past));
      tails = tails + select(z > V(0), tail, -tail);
      weight_ahead = weight_ahead + select(z > V(0), V(0), V(part.weight));
      sides = sides + select(past > V(0), -side, side);
      tail_height = tail_height + select(past > V(0), V(part.tail), V(0));
      normal = normal + density * V(r);
      normal_slope = normal_slope - density * V(r * r) * z;
      all_weight += T(part.weight);  // rounded as `weight_ahead` is, so the two cancel exactly
    }
    const V density = sides + tail_height * exp(at_most(V(D / 2) - x, V(10)));
    const V slope = normal - density;
    return {(V(all_weight) - weight_ahead) - tails - density, weight_ahead + tails + density,
            density, slope, normal_slope - slope};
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
