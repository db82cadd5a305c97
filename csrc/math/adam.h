// Adam (Kingma and Ba, 2015), with torch's default constants.
#pragma once

#include "math/kl.h"

namespace wg {

inline constexpr double kAverageDecay = 0.9, kSquareDecay = 0.999, kAdamEpsilon = 1e-8;

// What a parameter is to the KL.
enum class KlRole { kNone, kMean, kLogStdRatio };

// One parameter's numbers for one step.
template <class T>
struct AdamRates {
  T step_size, root_correction;  // with both corrections for the averages' start at zero

  static AdamRates at(double rate, Index step) {
    return {T(rate / (1 - std::pow(kAverageDecay, step))),
            T(1 / std::sqrt(1 - std::pow(kSquareDecay, step)))};
  }
};

template <class V>
struct AdamState {
  V value, average, square;
};

// The KL's term for this parameter, and its share of the loss. A ratio has no use for the prior.
template <class V>
struct KlTerm {
  KlRole role;
  V weight, prior_mean, inverse_prior_std;

  WG_INLINE V at(V value) const {
    return role == KlRole::kMean ? kl_of_means(value, prior_mean, inverse_prior_std)
                                 : kl_of_log_ratio(value);
  }
  WG_INLINE V slope(V value) const {
    return role == KlRole::kMean ? kl_slope_of_means(value, prior_mean, inverse_prior_std)
                                 : kl_slope_of_log_ratio(value);
  }
};

// One step on a loss whose gradient is `grad` plus the KL's share. Returns the change in the KL.
template <class V>
WG_INLINE V adam_step(AdamState<V>& x, V grad, const KlTerm<V>& kl, AdamRates<Scalar<V>> rates) {
  const V before = x.value;
  if (kl.role != KlRole::kNone) grad = grad + kl.weight * kl.slope(before);
  x.average = x.average + V(1 - kAverageDecay) * (grad - x.average);
  x.square = V(kSquareDecay) * x.square + V(1 - kSquareDecay) * grad * grad;
  x.value = before - V(rates.step_size) * x.average /
                         (sqrt(x.square) * V(rates.root_correction) + V(kAdamEpsilon));
  return kl.role == KlRole::kNone ? V(0) : kl.at(x.value) - kl.at(before);
}

}  // namespace wg
