// y clamped between a lower and an upper limit, either of which may be infinite: hardtanh and
// relu6.
//
// All is worked out from the limit that is nearer to mu, as if that were the lower one. It lies a
// deviations above mu, and the other limit b >= |a| above.
#pragma once

#include "math/kink.h"

namespace wg {

struct Hardtanh : LongFormula {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>& limits) {
    return at_most(at_least(y, limits.first), limits.second);
  }

  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>& limits) {
    const V low = limits.first, high = limits.second, length = high - low;
    const auto mirrored = high - mu < mu - low;
    const V flip = select(mirrored, V(-1), V(1)), near = select(mirrored, high, low);
    const auto outside = flip * (near - mu) > V(0);
    const Kink<V> at = locate_kink(near - mu, v);
    const V t = at.t, sigma = at.sigma, inverse = at.inverse_sigma;
    const V a = select(outside, t, -t), b = locate_kink(select(mirrored, low, high) - mu, v).t;
    const Tail<V> first = normal_tail(t), second = normal_tail(b);

    // Limits that are over a deviation apart: phi is the difference of two relus.
    const V rho_a = at_least(first.density - t * first.mass, V(0));
    const V rho_b = at_least(second.density - b * second.mass, V(0)), shift = rho_a - rho_b;
    const V below = select(outside, V(1) - first.mass, first.mass);
    const V between = select(outside, first.mass, V(1) - first.mass) - second.mass;
    const V share = between - t * rho_a - select(outside, b - t - t, b) * rho_b - shift * shift;
    // The mean's distances from the two limits, in deviations.
    const V rise = shift + at_least(-a, V(0)), rest = b - a - rise;
    const Variance<V> apart{v * share, V(2) * sigma * (rise * below - rest * second.mass),
                            between - rise * first.density - rest * second.density};

    // Closer ones, where all those would cancel: quadrature for x = (phi - near) / length.
    const V width = length * inverse;
    V x0 = V(0), x1 = V(0), x2 = V(0);  // the parts of E[x^k] from between the limits
    gauss_legendre<V>([&](V node, V weight) {
      const V part = weight * width * normal_density(a + width * node);
      x0 = x0 + part, x1 = x1 + part * node, x2 = x2 + part * node * node;
    });
    const V x = x1 + second.mass, lean = x1 - x * x0;
    const Variance<V> together{length * length * (x2 + second.mass - x * x), V(2) * length * lean,
                               width * (a * lean + width * (x2 - x * x1))};

    const auto close = length <= sigma;
    const Variance<V> variance = either(close, together, apart);
    const V fall = select(close, a * x0 + width * x1, first.density - second.density);
    const V bend = select(close, a * fall - x0 + width * (a * x1 + width * x2),
                          a * first.density - b * second.density);
    return {
        select(close, near + flip * length * x, select(outside, near, mu) + flip * sigma * shift),
        at_least(variance.value, V(0)),
        select(close, x0, between),
        V(0.5) * flip * fall * inverse,
        flip * variance.grad_mu,
        variance.grad_v,
        V(0.5) * bend * inverse * inverse};
  }
};

}  // namespace wg
