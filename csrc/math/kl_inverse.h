// The largest u with kl(risk || u) <= budget. A bound rests on it, so it is found in float64 with
// the C library's functions on every device, and rounded up.
#pragma once

#include "arguments.h"

namespace wg {

inline constexpr double kTinyRisk = 1e-300;
// The bound counts as flat once 1 - u is this small a share of 1 - risk.
inline constexpr double kFlatShare = 0.01;

struct Bound {
  double value, grad_risk, grad_budget;
};

// Solves for w = log((1 - p) / (1 - u)). The divergence is convex in w, so Newton's method from
// above stays above the root. Rounding moves u by a few units in the last place, which the factor
// on it more than covers.
WG_INLINE double upper_root(double risk, double budget) {
  if (!(risk >= 0 && risk <= 1 && budget >= 0)) return NAN;
  if (budget == 0) return risk;
  const double p = at_most(at_least(risk, double(kTinyRisk)), 1 - 0x1p-53),
               b = at_most(budget, 1e3);
  const double rest = 1 - p;
  // kl >= (u - p)^2 / 2u and kl >= (u - p)^2 / 2(1 - p); the last bound is tight as u nears 1.
  const double gap = at_most(b + sqrt(b) * sqrt(b + 2 * p), sqrt(2 * rest * b));
  double w = at_most(-std::log1p(-at_most(gap / rest, 1.0)), (b - p * log(p)) / rest);
  for (int i = 0; i < 7; ++i) {
    const double drop = rest * expm1(-w);  // p - u
    const double step = (rest * w - p * std::log1p(-drop / p) - b) * (1 - p / drop);
    if (!(step > 0)) break;
    w = at_least(w - step, 0.0);
  }
  return at_most((p - rest * expm1(-w)) * (1 + 0x1p-48), 1.0);
}

// An infinite derivative by the budget comes out as 0.
WG_INLINE Bound kl_inverse(double risk, double budget) {
  const double u = upper_root(risk, budget);
  if (u == 1) return {u, 0, 0};
  if (u <= risk) return {u, 1, 0};
  const double p = at_least(risk, double(kTinyRisk)), gap = u - p, rest = 1 - u;
  const double grad_budget = u * rest / gap;
  return {u, grad_budget * (std::log1p(gap / p) + std::log1p(gap / rest)), grad_budget};
}

// The same bound while it has a gradient to train on, and McAllester's beyond. A surrogate's risk
// may pass 1.
WG_INLINE Bound invkl_objective(double risk, double penalty) {
  const Bound tight = kl_inverse(at_most(risk, 1.0), penalty);
  const bool flat = 1 - tight.value <= kFlatShare * at_least(1 - risk, 0.0);
  if (!flat) return tight;
  const double slack = sqrt(penalty / 2);
  return {risk + slack, 1, 0.25 / slack};
}

WG_INLINE float rounded_up(double x) {
  const float nearest = float(x);
  return nearest < x ? ::nextafterf(nearest, INFINITY) : nearest;
}

template <class T>
WG_INLINE void invert_element(const KlInversion<T>& in, Index i, T* out, Pair<T> slopes) {
  Bound bound;
  if (in.examples > 0) {
    bound = invkl_objective(in.risk[i], (in.budget[i] + in.cost) / double(in.examples));
    bound.grad_budget /= double(in.examples);
  } else {
    bound = kl_inverse(in.risk[i], in.budget[i]);
  }
  out[i] = is_single<T> || in.single ? T(rounded_up(bound.value)) : T(bound.value);
  slopes.first[i] = T(bound.grad_risk);
  slopes.second[i] = T(bound.grad_budget);
}

}  // namespace wg
