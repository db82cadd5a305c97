// Moments of phi(Y) for Y ~ N(mu, v). An activation is a struct with phi itself (`apply`), for
// sampling, and `moments`; `with_activation` is the table. No variance here is a difference of
// raw moments where |mu| is far above sigma, since that would cancel to noise.
#pragma once

#include "math/logistic.h"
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
  static WG_INLINE Moments<V> moments(V mu, V v, V parameter) {
    Kink<V> at = locate_kink(mu, v);
    at.tail = normal_tail(at.t);
    return Phi::from_kink(mu, v, at, parameter);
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
  static WG_INLINE V apply(V y, V) {
    return at_least(y, V(0));
  }
  // piecewise_linear at slope 0, in half the operations.
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, V) {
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
  static WG_INLINE V apply(V y, V slope) {
    return select(y > V(0), y, slope * y);
  }
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, V slope) {
    return piecewise_linear(mu, v, at, slope);
  }
};

struct Abs : Kinked<Abs> {
  template <class V>
  static WG_INLINE V apply(V y, V) {
    return abs(y);
  }
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, V) {
    return piecewise_linear(mu, v, at, V(-1));
  }
};

struct Sin {
  template <class V>
  static WG_INLINE V apply(V y, V) {
    return sincos(y).sin;
  }
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, V) {
    return from_wave(sincos(mu), decay(v));
  }
  template <class V>
  static WG_INLINE V decay(V v) {
    return expm1(V(-0.5) * v);
  }
  template <class V>
  static WG_INLINE Moments<V> from_wave(const SinCos<V>& wave, V drop) {
    const V damp = V(1) + drop;
    const V kept = damp * damp, lost = -drop * (V(1) + damp);  // e^-v and 1 - e^-v
    const V mean = damp * wave.sin, mean_mu = damp * wave.cos;
    return {mean,
            lost * (V(0.5) * lost + mean_mu * mean_mu),
            mean_mu,
            V(-0.5) * mean,
            V(-2) * lost * mean * mean_mu,
            kept * lost + mean_mu * mean_mu * (kept - lost),
            V(-0.5) * mean_mu};
  }
};

struct Sign : Kinked<Sign> {
  template <class V>
  static WG_INLINE V apply(V y, V) {
    return select(y > V(0), V(1), select(y < V(0), V(-1), y));
  }
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, V) {
    const V d = at.tail.density, n = at.tail.mass;
    const V side = apply(mu, mu), mean = side * (V(1) - V(2) * n);
    const V mean_mu = V(2) * d * at.inverse_sigma;
    const V mean_v = V(-0.5) * side * at.t * mean_mu * at.inverse_sigma;
    return {mean,
            select(v > V(0), V(4) * n * (V(1) - n), V(0)),
            mean_mu,
            mean_v,
            V(-2) * mean * mean_mu,
            V(-2) * mean * mean_v,
            V(0.5) * (at.t * at.t - V(1)) * mean_mu * at.inverse_sigma * at.inverse_sigma};
  }
};

// The integral of exp(-k (1 + u^2)) / (1 + u^2) from a = (1 + w)^(-1/2) to 1, which is
// 2 pi times a difference of two values of Owen's T, and minus its derivative by k.
template <class V>
struct OwenGap {
  V a, value = V(0), decay = V(0);
  WG_INLINE OwenGap(V k, V w) {
    const V root = sqrt(V(1) + w);
    a = V(1) / root;
    const V length = w * a / (root + V(1));  // 1 - a, without cancelling
    gauss_legendre<V>([&](V node, V weight) {
      const V stretch = V(1) + square(a + length * node);
      const V term = weight * length * exp(-k * stretch);
      value = value + term / stretch;
      decay = decay + term;
    });
  }
};

struct Erf {
  template <class V>
  static WG_INLINE V apply(V y, V) {
    return error_function(y);
  }
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, V) {
    const V b = V(1) / sqrt(V(1) + V(2) * v), h = mu * b;
    const OwenGap<V> gap(h * h, V(4) * v);
    const V mean_h = V(2 * kSqrt2 * kInvSqrt2Pi) * exp(-h * h), h_v = -h * b * b;
    const V variance_h = V(-8 / kPi) * h * gap.decay, stretch = V(1) + gap.a * gap.a;
    const V edge = V(8 / kPi) * gap.a * gap.a * gap.a * exp(-h * h * stretch) / stretch;
    return {error_function(h),
            V(4 / kPi) * gap.value,
            mean_h * b,
            mean_h * h_v,
            variance_h * b,
            variance_h * h_v + edge,
            (V(2) * mean_h * h * h - mean_h) * b * b * b};
  }
};

// gelu(y) = y + gelu(-y), so everything is worked out at -|mu|, where it is small.
struct Gelu {
  template <class V>
  static WG_INLINE V apply(V y, V) {
    return y * normal_cdf(y);
  }

  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, V) {
    const V w = V(1) / (V(1) + v), r = sqrt(w);
    const V t = at_most(abs(mu) * r, V(kFarTail)), h = -t, left = h / r;
    const auto [d, n] = normal_tail(t);
    // The mean at -|mu|, and its first three derivatives by mu.
    const V m0 = left * n + v * r * d, m1 = n + w * h * d;
    const V m2 = r * d * (V(1) + w * (V(1) - h * h));
    const V m3 = w * d * h * (w * (h * h - V(3)) - V(1));
    const Variance<V> near = series(at_most(v, V(0.25)), w, r, h, d, m1, m2, m3);
    const Variance<V> far = closed_form(left, v, w, r, h, d, n, m0, m1, m2);
    return ramp_moments(mu, v, m0, m1, m2, m3, either(v <= V(0.25), near, far));
  }

 private:
  // Var = the sum over k >= 1 of v^k m_k^2 / k!, where m_k is the mean's kth derivative by mu:
  // m_k = r^(k-1) (d^(k-2)(h) - w d^(k)(h)).
  template <class V>
  static WG_INLINE Variance<V> series(V v, V w, V r, V h, V d, V m1, V m2, V m3) {
    using T = Scalar<V>;
    Variance<V> sum{V(0), V(0), V(0)};
    V older = (h * h - V(1)) * d, old = h * (V(3) - h * h) * d;  // d^(k+1) and d^(k+2)
    V scale = w, weight = V(1);                                  // r^(k+1), v^(k-1) / (k-1)!
    for (int k = 1; k <= (is_single<V> ? 12 : 24); ++k) {
      sum.grad_v = sum.grad_v + weight * m1 * m1;
      weight = weight * v * V(T(1) / T(k));
      const V term = weight * m1;
      sum = {sum.value + term * m1, sum.grad_mu + V(2) * term * m2, sum.grad_v + term * m3};
      const V next = -h * old - V(T(k + 2)) * older;
      scale = scale * r;
      m1 = m2, m2 = m3, m3 = scale * (older - w * next);
      older = old, old = next;
    }
    return sum;
  }

  // Stein's identity reduces E[phi^2] and its derivatives to a = E[N(Y)^2],
  // j_k = E[Y^k N(Y) d(Y)] and k_k = E[Y^k d(Y)^2].
  template <class V>
  static WG_INLINE Variance<V> closed_form(V mu, V v, V w, V r, V h, V d, V n, V m0, V m1, V m2) {
    const OwenGap<V> gap(V(0.5) * h * h, V(2) * v);
    const V b = gap.a, a = n * n + V(1 / kPi) * gap.value;
    const V centre = mu * b * b, mu_w = mu * w, v_w = v * w;
    const V k0 = V(0.5 / kPi) * b * exp(-mu * centre), k2 = (centre * centre + v * b * b) * k0;
    const V j0 = r * d * normal_tail(-b * h).mass, j1 = mu_w * j0 + v_w * k0;
    const V j2 = mu_w * j1 + v_w * (j0 + centre * k0), j3 = mu_w * j2 + v_w * (V(2) * j1 + k2);
    const V cross = mu * a + V(2) * v * j0;  // E[Y N(Y)^2]
    return {mu * cross + v * (a + V(2) * j1) - m0 * m0, V(2) * (cross + j2 - m0 * m1),
            a + V(4) * j1 + k2 - j3 - m0 * m2};
  }
};

struct Identity {
  template <class V>
  static WG_INLINE V apply(V y, V) {
    return y;
  }
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, V) {
    return {mu, v, V(1), V(0), V(0), V(1), V(0)};
  }
};

// `kind` is a row of widegauss/activations/table.py; `parameter` is leaky_relu's slope.
struct Activation {
  int kind;
  double parameter;
};
inline constexpr int kActivations = 12;

template <class F>
WG_INLINE auto with_activation(int kind, F f) {
  switch (kind) {
    case 0:
      return f(Relu{});
    case 1:
      return f(LeakyRelu{});
    case 2:
      return f(Abs{});
    case 3:
      return f(Sin{});
    case 4:
      return f(Sign{});
    case 5:
      return f(Erf{});
    case 6:
      return f(Gelu{});
    case 7:
      return f(Tanh{});
    case 8:
      return f(Sigmoid{});
    case 9:
      return f(Silu{});
    case 10:
      return f(Softplus{});
    default:
      return f(Identity{});
  }
}

template <class Phi, class V>
WG_INLINE Moments<V> activation_moments(V mu, V v, V parameter) {
  return checked(Phi::moments(mu, v, parameter), mu, v);
}

}  // namespace wg
