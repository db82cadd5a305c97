// KL(N(mean, std^2) || N(prior_mean, prior_std^2)), as the sum of a term in each.
#pragma once

#include "math/scalar.h"

namespace wg {

template <class V>
WG_INLINE V kl_of_means(V mean, V prior_mean, V inverse_prior_std) {
  return V(0.5) * square((mean - prior_mean) * inverse_prior_std);
}

// (ratio^2 - 1) / 2 - log ratio, kept exact as the ratio nears 1.
template <class V>
WG_INLINE V kl_of_stds(V std, V prior_std) {
  const V ratio = std / prior_std, excess = (std - prior_std) / prior_std;
  const V lost = select(ratio > V(0.5), (excess - (ratio - V(1))) / ratio, V(0));
  const V term = V(0.5) * excess * excess + (excess - log(ratio) - lost);
  return select((std >= V(0)) & (prior_std >= V(0)), at_least(term, V(0)), V(NAN));
}

// The derivative of the same term by the log of the ratio: ratio^2 - 1.
template <class V>
WG_INLINE V kl_slope_of_log_ratio(V log_ratio) {
  const V largest = V(40);  // the vector exponential stops at 80
  return select(log_ratio > largest, V(INFINITY), expm1(V(2) * at_most(log_ratio, largest)));
}

template <class V>
WG_INLINE V kl_of_log_ratio(V log_ratio) {
  return at_least(V(0.5) * kl_slope_of_log_ratio(log_ratio) - log_ratio, V(0));
}

// A prior's deviation must be positive.
template <class T>
WG_INLINE T inverse_of_prior_std(T prior_std) {
  return nan_unless(prior_std > T(0), T(1) / prior_std);
}

template <class V>
WG_INLINE V kl_slope_of_means(V mean, V prior_mean, V inverse_prior_std) {
  return (mean - prior_mean) * inverse_prior_std * inverse_prior_std;
}

template <class V>
struct KlGradient {
  V mean, std, prior_std;  // prior_mean's is minus mean's
};

template <class V>
WG_INLINE KlGradient<V> kl_gradient(V mean, V std, V prior_mean, V prior_std) {
  const V inverse = V(1) / prior_std, z = (mean - prior_mean) * inverse;
  const V excess = (std - prior_std) * inverse * (std + prior_std) * inverse;  // ratio^2 - 1
  return {z * inverse, excess / std, -(excess + z * z) * inverse};
}

}  // namespace wg
