// The activations that are linear on each side of zero, and what any with a kink there starts from.
#pragma once

#include "math/moments.h"
#include "math/normal.h"

namespace wg {

// Where mu lies from a kink at zero: t deviations away, with `tail` the normal's tail beyond t.
template <class V>
struct Kink {
  V sigma, inverse_sigma, t;
  Tail<V> tail;
};

// Everything but the tail.
template <class V>
WG_INLINE Kink<V> locate_kink(V mu, V v) {
  const V sigma = sqrt(v), inverse = V(1) / sigma;
  return {sigma,
          select(v > V(0), inverse, V(0)),  // so infinite derivatives come out as 0
          select(mu == V(0), V(0), at_most(abs(mu * inverse), V(kFarTail))),
          {V(0), V(0)}};
}

// The base of an activation whose moments are algebra on a Kink, in `Phi::from_kink`. A CPU takes
// the steps in separate loops, each short enough for its iterations to overlap.
template <class Phi>
struct Kinked {
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>& parameters) {
    Kink<V> at = locate_kink(mu, v);
    at.tail = normal_tail(at.t);
    return Phi::from_kink(mu, v, at, parameters);
  }
};

// phi(y) = k y + c relu(-s y), where s is the side of zero that mu is on, k the slope there and c
// the jump in slope. The relu then only ever sees a tail.
template <class V>
WG_INLINE Moments<V> piecewise_linear(V mu, V v, const Kink<V>& at, V left_slope) {
  const V d = at.tail.density, n = at.tail.mass, c = V(1) - left_slope;
  const V k = select(mu > V(0), V(1), left_slope), cs = select(mu > V(0), c, -c);
  const V rho = at_least(d - at.t * n, V(0));  // E[relu] / sigma
  const V share = at_least(k * (k - V(2) * cs * n) + c * c * (n - rho * (at.t + rho)), V(0));
  const V bend = k * d - cs * rho * (V(1) - n);
  return {k * mu + c * at.sigma * rho,
          v * share,
          k - cs * n,
          V(0.5) * c * d * at.inverse_sigma,
          V(2) * c * at.sigma * bend,
          share - at.t * cs * bend,
          V(-0.5) * cs * at.t * d * at.inverse_sigma * at.inverse_sigma};
}

struct Relu : Kinked<Relu> {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return at_least(y, V(0));
  }
  // piecewise_linear at slope 0, in half the operations.
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, const Parameters<V>&) {
    const V d = at.tail.density, n = at.tail.mass;
    const auto right = mu > V(0);
    const V on = select(right, V(1) - n, n), off = select(right, n, V(1) - n);
    const V rho = at_least(d - at.t * n, V(0)), mean = at_least(mu, V(0)) + at.sigma * rho;
    return {mean,
            v * at_least(on - rho * (at.t + rho), V(0)),
            on,
            V(0.5) * d * at.inverse_sigma,
            (mean + mean) * off,
            on - d * (rho + select(right, at.t, V(0))),
            select(right, V(-0.5), V(0.5)) * at.t * d * at.inverse_sigma * at.inverse_sigma};
  }
};

struct LeakyRelu : Kinked<LeakyRelu> {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>& slope) {
    return select(y > V(0), y, slope.first * y);
  }
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, const Parameters<V>& slope) {
    return piecewise_linear(mu, v, at, slope.first);
  }
};

struct Abs : Kinked<Abs> {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return abs(y);
  }
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, const Parameters<V>&) {
    return piecewise_linear(mu, v, at, V(-1));
  }
};

}  // namespace wg
