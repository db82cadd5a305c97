// phi(y) = scale relu(y) + depth g(y), where g(y) = expm1(rate min(y, 0)) and rate > 0: elu, celu
// and selu. The parameters are scale, depth and rate.
//
// relu(y) g(y) is 0, so the two parts have the covariance -E[relu] E[g].
#pragma once

#include "math/kink.h"

namespace wg {

struct Elu : LongFormula {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>& p) {
    return select(y > V(0), p.first * y, p.second * expm1(p.third * at_most(y, V(0))));
  }

  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>& p) {
    const V scale = p.first, depth = p.second, rate = p.third;
    Kink<V> at = locate_kink(mu, v);
    at.tail = normal_tail(at.t);
    const Moments<V> relu = Relu::from_kink(mu, v, at, p);
    const auto right = mu > V(0);
    const V on = relu.mean_mu, off = select(right, at.tail.mass, V(1) - at.tail.mass);
    const V d = at.tail.density, z = select(right, at.t, -at.t);
    const V m = rate * mu, s = rate * at.sigma, s_squared = rate * rate * v;  // of X = rate Y

    // E[e^X] and E[e^2X], and their parts where X < 0. The caps bind only where they are not used.
    const V whole = exp(at_most(m + V(0.5) * s_squared, V(1)));
    const V e1 = left_part(whole, d, z + s);
    const V e2 = left_part(exp(at_most(V(2) * (m + s_squared), V(1))), d, z + s + s);

    // For a narrow X the moments of g would cancel. With mu to the right g is a tail, and with mu
    // to the left it is expm1(X) less a tail.
    const V small = at_most(s, V(kNarrowDeviation));
    const MeanAndVariance<V> tail = expm1_of_tail(at, select(right, -small, small));
    const V left_mean = expm1(at_most(m, V(0)) + V(0.5) * small * small) - tail.mean;
    const V left_variance =
        whole * whole * expm1(small * small) - tail.variance + V(2) * left_mean * tail.mean;
    const auto narrow = s <= V(kNarrowDeviation);
    const V g_mean = select(narrow, select(right, tail.mean, left_mean), e1 - off);
    const V g_variance = select(narrow, select(right, tail.variance, left_variance),
                                e2 - e1 * (e1 + on + on) + on * off);

    const V above = scale * relu.mean, below = depth * g_mean, mean = above + below;
    const V left_slope = depth * rate, jump = scale - left_slope;  // of phi' at 0
    // phi's covariances with the step at 0, and with e^X on its left.
    const V with_step = above * off - below * on;
    const V with_curve = depth * g_variance + below * on - above * e1;
    const V at_kink = d * at.inverse_sigma;  // Y's density there
    const V mean_in_deviations = select(v > V(0), mean * at.inverse_sigma, jump * d);
    return {mean,
            at_least(
                scale * scale * relu.variance + depth * (depth * g_variance) - V(2) * above * below,
                V(0)),
            scale * on + left_slope * e1,
            V(0.5) * (jump * at_kink + left_slope * rate * e1),
            V(2) * (scale * with_step + left_slope * with_curve),
            scale * scale * on + left_slope * (left_slope * e2 + rate * with_curve) -
                select(d > V(0), jump * d * mean_in_deviations, V(0)),
            V(0.5) * (left_slope * rate * (rate * e1 - at_kink) -
                      jump * z * at_kink * at.inverse_sigma)};
  }

 private:
  static constexpr double kNarrowDeviation = 0.5;

  template <class V>
  struct MeanAndVariance {
    V mean, variance;
  };

  // whole N(-x), given that whole d(x) = density. It never overflows, though `whole` would.
  template <class V>
  static WG_INLINE V left_part(V whole, V density, V x) {
    const V tail = density * mills_ratio(abs(x));
    return select(x < V(0), whole - tail, tail);
  }

  // Of expm1(step relu(Z - t)), for a standard normal Z. Taylor's series has the terms
  // step^k E[relu(Z - t)^k] / k!, and integrating by parts gives each from the last two.
  template <class V>
  static WG_INLINE MeanAndVariance<V> expm1_of_tail(const Kink<V>& at, V step) {
    using T = Scalar<V>;
    const V step_squared = step * step, pull = step * at.t;
    V older = at.tail.mass, term = step * (at.tail.density - at.t * at.tail.mass);
    V mean = term, second = V(0);
    WG_UNROLL
    for (int k = 2; k <= (is_single<V> ? 16 : 27); ++k) {
      const V next = (step_squared * older - pull * term) * V(T(1) / T(k));
      older = term, term = next;
      mean = mean + term, second = second + V(T((1 << k) - 2)) * term;
    }
    return {mean, second - mean * mean};
  }
};

}  // namespace wg
