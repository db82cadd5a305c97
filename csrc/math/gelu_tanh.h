// GELU's tanh form: phi(y) = y gate(y), where the gate is the sigmoid of a cubic.
//
// To rounding, the gate is a step N(y / sqrt(tau)) plus a short series of that step's derivatives.
// Noise of variance v only widens the step to tau + v, so one series serves every v. A second
// series gives the bump phi(y) phi(-y) = phi(y)^2 - y phi(y). All is worked out at -|mu|.
#pragma once

#include "math/gelu_series.h"
#include "math/logistic.h"

namespace wg {

struct GeluTanh : LongFormula {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return y * Sigmoid::apply(V(4 * kInvSqrt2Pi) * y * (V(1) + V(0.044715) * y * y), {});
  }

  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>&) {
    constexpr int kOrders = kSeriesTerms<V> + 4;
    const V left = -at_most(abs(mu), V(1e30)), r = V(1) / sqrt(v + V(kGeluTau));
    const V t = at_most(-left * r, V(kFarTail)), rate = t * r, precision = r * r;
    const Tail<V> tail = normal_tail(t);

    // A window on the derivatives of the step's slope, which moves on by Hermite's recurrence.
    V g[kOrders + 1] = {}, pull = precision;
    const auto extend = [&](int k) {
      g[k] = rate * g[k - 1] - pull * g[k - 2], pull = pull + precision;
    };
    g[0] = tail.density * r, g[1] = rate * g[0];
    WG_UNROLL
    for (int k = 2; k <= kOrders; ++k) extend(k);

    Expected<V, kOrders> gate;
    Expected<V, 3> bump{{V(0), V(0), V(0)}};
    gate.at[0] = tail.mass;
    WG_UNROLL
    for (int k = 1; k < kOrders; ++k) gate.at[k] = g[k - 1];
    WG_DEVICE_ROLLED
    for (int i = 0; i < kGeluTerms<Scalar<V>>; ++i) {
      const auto term = gelu_term<Scalar<V>>(i);
      WG_UNROLL
      for (int k = 0; k < kOrders; ++k) gate.at[k] = gate.at[k] + V(term.gate) * g[k + 1];
      WG_UNROLL
      for (int k = 0; k < 3; ++k) bump.at[k] = bump.at[k] + V(term.bump) * g[k];
      WG_UNROLL
      for (int k = 0; k < kOrders - 1; ++k) g[k] = g[k + 2];
      extend(kOrders - 1), extend(kOrders);
    }

    const auto m = gate.times_input(left, v);
    auto squared = m.times_input(left, v);
    WG_UNROLL
    for (int k = 0; k < 3; ++k) squared.at[k] = squared.at[k] + bump.at[k];
    // It bends on half the scale that silu does.
    const Variance<V> variance = variance_of(m, squared, v, kNarrow / 4);
    return ramp_moments(mu, v, m.at[0], m.at[1], m.at[2], m.at[3], variance);
  }
};

}  // namespace wg
