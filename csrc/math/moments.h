// What an activation's formula gives for Y ~ N(mu, v), and the chain rule on it.
#pragma once

#include "math/scalar.h"

namespace wg {

// E[phi] and Var[phi], their derivatives by mu and v, and the derivative by v of the slope
// E[phi'] = mean_mu. A kernel leaves unread what it does not need, and the compiler drops it.
template <class V>
struct Moments {
  V mean, variance, mean_mu, mean_v, variance_mu, variance_v, slope_v;
};

// The numbers that choose one function of a family. Its formula says what they are.
template <class V>
struct Parameters {
  V first, second, third;

  template <class U>
  WG_INLINE Parameters<U> as() const {
    return {U(first), U(second), U(third)};
  }
};

// The base of an activation whose formula a CPU compiles once, for the forward and backward passes.
struct LongFormula {};

// A variance, and its derivatives.
template <class V>
struct Variance {
  V value, grad_mu, grad_v;
};

template <class Mask, class V>
WG_INLINE Variance<V> either(const Mask& mask, const Variance<V>& a, const Variance<V>& b) {
  return {select(mask, a.value, b.value), select(mask, a.grad_mu, b.grad_mu),
          select(mask, a.grad_v, b.grad_v)};
}

// The moments of a phi with phi(y) = y + phi(-y), from those at -|mu|, where they are small: the
// mean m0, its first three derivatives by mu, and the variance.
template <class V>
WG_INLINE Moments<V> ramp_moments(V mu, V v, V m0, V m1, V m2, V m3, const Variance<V>& left) {
  const auto right = mu > V(0);
  return {select(right, mu + m0, m0),
          at_least(select(right, left.value + v * (V(1) - V(2) * m1), left.value), V(0)),
          select(right, V(1) - m1, m1),
          V(0.5) * m2,
          select(right, V(2) * v * m2 - left.grad_mu, left.grad_mu),
          select(right, left.grad_v + V(1) - V(2) * m1 - v * m3, left.grad_v),
          select(right, V(-0.5), V(0.5)) * m3};
}

// NaN where mu is NaN, or v is NaN or negative.
template <class V>
WG_INLINE Moments<V> checked(Moments<V> m, V mu, V v) {
  const auto valid = (mu == mu) & (v >= V(0));
  m.mean = nan_unless(valid, m.mean);
  m.variance = nan_unless(valid, m.variance);
  return m;
}

// E[phi'] of checked moments.
template <class V>
WG_INLINE V slope_of(const Moments<V>& m) {
  return nan_unless(m.mean == m.mean, m.mean_mu);
}

template <class V>
struct InputGradient {
  V mu, v;
};

// The chain rule from the gradients of E[phi], Var[phi] and E[phi^2] = Var[phi] + E[phi]^2.
template <class V>
WG_INLINE InputGradient<V> pull_back(const Moments<V>& m, V grad_mean, V grad_variance,
                                     V grad_second) {
  grad_mean = grad_mean + V(2) * m.mean * grad_second;  // NaN in the mean reaches both gradients
  grad_variance = grad_variance + grad_second;
  return {grad_mean * m.mean_mu + grad_variance * m.variance_mu,
          grad_mean * m.mean_v + grad_variance * m.variance_v};
}

// The chain rule from the gradients of E[phi], Var[phi] and E[phi']. By the heat equation, the
// slope's derivative by mu is twice the mean's by v.
template <class V>
WG_INLINE InputGradient<V> pull_back_layer(const Moments<V>& m, V grad_mean, V grad_variance,
                                           V grad_slope) {
  grad_mean = nan_unless(m.mean == m.mean, grad_mean);
  return {grad_mean * m.mean_mu + grad_variance * m.variance_mu + V(2) * grad_slope * m.mean_v,
          grad_mean * m.mean_v + grad_variance * m.variance_v + grad_slope * m.slope_v};
}

}  // namespace wg
