// Moments of phi(Y) for Y ~ N(mu, v). An activation is a struct with phi itself (`apply`), for
// sampling, and `moments`; `with_activation` is the table. No variance here is a difference of
// raw moments where |mu| is far above sigma, since that would cancel to noise.
#pragma once

#include <cstring>

#include "math/elu.h"
#include "math/gelu_tanh.h"
#include "math/hardtanh.h"
#include "math/kink.h"
#include "math/logistic.h"

namespace wg {

struct Sin {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return sincos(y).sin;
  }
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>&) {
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
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return select(y > V(0), V(1), select(y < V(0), V(-1), y));
  }
  template <class V>
  static WG_INLINE Moments<V> from_kink(V mu, V v, const Kink<V>& at, const Parameters<V>&) {
    const V d = at.tail.density, n = at.tail.mass;
    const V side = apply(mu, {}), mean = side * (V(1) - V(2) * n);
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
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return error_function(y);
  }
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>&) {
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
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return y * normal_cdf(y);
  }

  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>&) {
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
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return y;
  }
  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>&) {
    return {mu, v, V(1), V(0), V(0), V(1), V(0)};
  }
};

// The rows of widegauss/activations/table.py that share a formula, and the number of all rows.
inline constexpr int kElu = 13, kCelu = 14, kSelu = 15, kRelu6 = 16, kHardtanh = 17;
inline constexpr int kActivations = 18;

// A row of the table and its formula's parameters, from the two numbers of an op's schema.
//
// `code` is the row. But hardtanh has two limits: `parameter` is the upper one and, unless the
// lower is 0, `code` holds the lower's 64 bits. No row is mistaken for those, since as a float a
// small integer is subnormal.
struct Activation {
  int kind;  // -1 if the code is neither
  Parameters<double> parameters;

  Activation() = default;
  Activation(Index code, double parameter) : kind(int(code)), parameters{parameter, 0, 0} {
    constexpr double kSeluScale = 1.0507009873554805, kSeluAlpha = 1.6732632423543772;
    if (code < 0 || code >= kActivations) {
      double low;
      std::memcpy(&low, &code, sizeof low);
      kind = std::isnormal(low) || std::isinf(low) ? kHardtanh : -1;
      parameters = {low, parameter, 0};
    }
    if (code == kElu) parameters = {1, parameter, 1};
    if (code == kCelu) parameters = {1, parameter, 1 / parameter};
    if (code == kSelu) parameters = {kSeluScale, kSeluScale * kSeluAlpha, 1};
    if (code == kRelu6) parameters = {0, 6, 0};
    if (code == kHardtanh) parameters = {0, parameter, 0};
  }
};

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
    case 12:
      return f(GeluTanh{});
    case kElu:
    case kCelu:
    case kSelu:
      return f(Elu{});
    case kRelu6:
    case kHardtanh:
      return f(Hardtanh{});
    default:
      return f(Identity{});
  }
}

template <class Phi, class V>
WG_INLINE Moments<V> activation_moments(V mu, V v, const Parameters<V>& parameters) {
  return checked(Phi::moments(mu, v, parameters), mu, v);
}

}  // namespace wg
