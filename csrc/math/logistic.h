// sigmoid, tanh, softplus and silu, whose moments have no closed form.
//
// To rounding, sigmoid(y) is a weighted sum of a few steps N(y / sqrt(tau)). Noise of variance v
// only widens each step to tau + v, so one sum serves every v. It gives E[softplus] and all its
// derivatives by mu, and each moment here is algebra on those. All is worked out at -|mu|.
#pragma once

#include "math/mixture.h"
#include "math/moments.h"
#include "math/normal.h"

namespace wg {

// E[f(Y)] and its derivatives by mu, which are E[f'(Y)], E[f''(Y)] and so on.
template <class V, int N>
struct Expected {
  V at[N];

  WG_INLINE Expected<V, N - 1> derivative() const {
    Expected<V, N - 1> out;
    WG_UNROLL
    for (int k = 0; k < N - 1; ++k) out.at[k] = at[k + 1];
    return out;
  }
  template <int K>
  WG_INLINE auto operator-(const Expected<V, K>& other) const {
    constexpr int kShared = K < N ? K : N;
    Expected<V, kShared> out;
    WG_UNROLL
    for (int k = 0; k < kShared; ++k) out.at[k] = at[k] - other.at[k];
    return out;
  }
  // Those of y f(y), by Stein's identity.
  WG_INLINE Expected<V, N - 1> times_input(V mu, V v) const {
    Expected<V, N - 1> out;
    out.at[0] = mu * at[0] + v * at[1];
    WG_UNROLL
    for (int k = 1; k < N - 1; ++k) out.at[k] = mu * at[k] + v * at[k + 1] + V(k) * at[k - 1];
    return out;
  }
};

// Up to this v, a variance is a series of this many terms; beyond it, E[phi^2] - E[phi]^2 does
// not cancel badly.
inline constexpr double kNarrow = 0.25;
template <class V>
inline constexpr int kSeriesTerms = is_single<V> ? 6 : 14;

// One step of the mixture, widened by the noise. Its middle is t widths above -|mu|.
template <class V>
struct MixtureStep {
  V width, inverse_width, t;
  Tail<V> tail;
};

template <class V>
struct Logistic {
  using Component = MixtureComponent<Scalar<V>>;
  static constexpr int kOrders = kSeriesTerms<V> + 5;
  V left, v;
  Expected<V, kOrders> softplus;
  Expected<V, 3> bump;     // softplus(y) softplus(-y)
  Expected<V, 2> entropy;  // softplus(y) - silu(y)

  // Empty sums, to which each step is then added.
  WG_INLINE Logistic(V mu, V variance) : left(-at_most(abs(mu), V(1e30))), v(variance) {
    WG_UNROLL
    for (int k = 0; k < kOrders; ++k) softplus.at[k] = V(0);
    WG_UNROLL
    for (int k = 0; k < 3; ++k) bump.at[k] = V(0);
    entropy.at[0] = entropy.at[1] = V(0);
  }

  // Everything but the tail.
  WG_INLINE MixtureStep<V> locate(const Component& component) const {
    const V width = sqrt(v + V(component.tau)), inverse = V(1) / width;
    return {width, inverse, at_most(-left * inverse, V(kFarTail)), {V(0), V(0)}};
  }

  WG_INLINE void add(const Component& component, const MixtureStep<V>& step) {
    const V weight(component.weight), r = step.inverse_width;
    const V ramp = step.width * at_least(step.tail.density - step.t * step.tail.mass, V(0));
    softplus.at[0] = softplus.at[0] + weight * ramp;
    softplus.at[1] = softplus.at[1] + weight * step.tail.mass;
    // The step's slope and its derivatives, by Hermite's recurrence.
    const V rate = step.t * r, precision = r * r;
    V g[kOrders - 2], pull = precision;
    g[0] = weight * step.tail.density * r, g[1] = rate * g[0];
    WG_UNROLL
    for (int k = 0; k < kOrders - 2; ++k) {
      if (k >= 2) g[k] = rate * g[k - 1] - pull * g[k - 2], pull = pull + precision;
      softplus.at[k + 2] = softplus.at[k + 2] + g[k];
    }
    WG_UNROLL
    for (int k = 0; k < 3; ++k)
      bump.at[k] = bump.at[k] + V(component.bump) * g[k] + V(component.bump_curvature) * g[k + 2];
    WG_UNROLL
    for (int k = 0; k < 2; ++k) entropy.at[k] = entropy.at[k] + V(component.tau) * g[k];
  }
};

// The base of an activation whose moments are algebra on the Logistic of Phi::kScale * Y, in
// `Phi::from_logistic`. A CPU takes the steps in separate loops, as for a Kink.
template <class Phi>
struct Mixed {
  static constexpr int kScale = 1;

  template <class V>
  static WG_INLINE Moments<V> moments(V mu, V v, const Parameters<V>&) {
    Logistic<V> logistic(V(Phi::kScale) * mu, V(Phi::kScale * Phi::kScale) * v);
    WG_DEVICE_ROLLED
    for (int i = 0; i < kMixtureComponents<Scalar<V>>; ++i) {
      const auto component = mixture_component<Scalar<V>>(i);
      MixtureStep<V> step = logistic.locate(component);
      step.tail = normal_tail(step.t);
      logistic.add(component, step);
    }
    return Phi::from_logistic(mu, logistic);
  }
};

// Var[phi], from the expectations m of phi and s of phi^2. For a narrow Y it is the sum over
// k >= 1 of v^k m_k^2 / k!. A phi that bends faster than these needs a lower `limit` on v.
template <class V, int N, int S>
WG_INLINE Variance<V> variance_of(const Expected<V, N>& phi, const Expected<V, S>& squared, V v,
                                  double limit = kNarrow) {
  using T = Scalar<V>;
  static_assert(N >= kSeriesTerms<V> + 3 && S >= 3);
  const V(&m)[N] = phi.at;
  const V(&s)[S] = squared.at;
  const V narrow = at_most(v, V(limit));
  Variance<V> series{V(0), V(0), V(0)};
  V weight = V(1);
  WG_UNROLL
  for (int k = 1; k <= kSeriesTerms<V>; ++k) {
    series.grad_v = series.grad_v + weight * m[k] * m[k];
    weight = weight * narrow * V(T(1) / T(k));
    const V term = weight * m[k];
    series = {series.value + term * m[k], series.grad_mu + V(2) * term * m[k + 1],
              series.grad_v + term * m[k + 2]};
  }
  const Variance<V> difference{s[0] - m[0] * m[0], s[1] - V(2) * m[0] * m[1],
                               V(0.5) * s[2] - m[0] * m[2]};
  return either(v <= V(limit), series, difference);
}

// sigmoid^2 = sigmoid - sigmoid'
struct Sigmoid : Mixed<Sigmoid> {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    const V decay = exp(-abs(y));
    return select(y > V(0), V(1), decay) / (V(1) + decay);
  }
  template <class V>
  static WG_INLINE Moments<V> from_logistic(V mu, const Logistic<V>& logistic) {
    const auto m = logistic.softplus.derivative();
    const Variance<V> variance = variance_of(m, m - m.derivative(), logistic.v);
    const V flip = select(mu > V(0), V(-1), V(1));
    return {select(mu > V(0), V(1) - m.at[0], m.at[0]),
            at_least(variance.value, V(0)),
            m.at[1],
            V(0.5) * flip * m.at[2],
            flip * variance.grad_mu,
            variance.grad_v,
            V(0.5) * m.at[3]};
  }
};

// tanh(y) = 2 sigmoid(2 y) - 1
struct Tanh : Mixed<Tanh> {
  static constexpr int kScale = 2;

  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    const V drop = expm1(V(-2) * abs(y)), size = -drop / (V(2) + drop);
    return select(y < V(0), -size, size);
  }
  template <class V>
  static WG_INLINE Moments<V> from_logistic(V mu, const Logistic<V>& logistic) {
    const Moments<V> m = Sigmoid::from_logistic(mu, logistic);
    const V size = V(2) * below_half(logistic);
    return {select(mu < V(0), -size, size), V(4) * m.variance,    V(4) * m.mean_mu, V(8) * m.mean_v,
            V(8) * m.variance_mu,           V(16) * m.variance_v, V(16) * m.slope_v};
  }

 private:
  // 1/2 - E[sigmoid] at -|mu|. Near 0 that cancels, so there it is Taylor's series from -|mu| to 0.
  template <class V>
  static WG_INLINE V below_half(const Logistic<V>& logistic) {
    using T = Scalar<V>;
    const auto m = logistic.softplus.derivative();
    const V step = at_most(-logistic.left, V(0.25));
    V rise = V(0);
    WG_UNROLL
    for (int k = kSeriesTerms<V>; k >= 1; --k) rise = (rise + m.at[k]) * (step * V(T(1) / T(k)));
    return select(step < V(0.25), rise, V(0.5) - m.at[0]);
  }
};

// softplus(y)^2 = y softplus(y) + softplus(y) softplus(-y)
struct Softplus : Mixed<Softplus> {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return at_least(y, V(0)) + log_one_plus(exp(-abs(y)));
  }
  template <class V>
  static WG_INLINE Moments<V> from_logistic(V mu, const Logistic<V>& logistic) {
    const V v = logistic.v;
    const auto& m = logistic.softplus;
    auto squared = m.times_input(logistic.left, v);
    WG_UNROLL
    for (int k = 0; k < 3; ++k) squared.at[k] = squared.at[k] + logistic.bump.at[k];
    return ramp_moments(mu, v, m.at[0], m.at[1], m.at[2], m.at[3], variance_of(m, squared, v));
  }
};

// silu(y)^2 = y silu(y) - y^2 sigmoid'(y)
struct Silu : Mixed<Silu> {
  template <class V>
  static WG_INLINE V apply(V y, const Parameters<V>&) {
    return y * Sigmoid::apply(y, {});
  }
  template <class V>
  static WG_INLINE Moments<V> from_logistic(V mu, const Logistic<V>& logistic) {
    const V left = logistic.left, v = logistic.v;
    const auto sigmoid = logistic.softplus.derivative();
    auto m = sigmoid.times_input(left, v);
    // The same two numbers, in a form that cancels less in the tail of a wide Y.
    const auto stable = logistic.softplus - logistic.entropy;
    WG_UNROLL
    for (int k = 0; k < 2; ++k) m.at[k] = select(v > V(kNarrow), stable.at[k], m.at[k]);
    const auto squared =
        m.times_input(left, v) - sigmoid.derivative().times_input(left, v).times_input(left, v);
    return ramp_moments(mu, v, m.at[0], m.at[1], m.at[2], m.at[3], variance_of(m, squared, v));
  }
};

}  // namespace wg
