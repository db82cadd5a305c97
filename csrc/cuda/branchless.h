// Relu's moments in float32, by the shared formula, with no branch.
//
// CUDA rounds a root or a reciprocal correctly by one Newton step on the hardware's estimate, and
// branches to a slower routine for extreme arguments. Those branches keep the compiler from
// interleaving a pack's elements, and their calls take registers. `Branchless` takes the same step
// and no more, which is enough for the arguments that this one formula has.
#pragma once

#include "cuda/platform.h"
#include "math/activations.h"

namespace wg::cuda {

struct Branchless {
  float x;

  Branchless() = default;
  WG_DEVICE explicit Branchless(double value) : x(float(value)) {}
  WG_DEVICE explicit Branchless(float value) : x(value) {}
  WG_DEVICE explicit Branchless(int value) : x(float(value)) {}

  using V = Branchless;
  friend WG_DEVICE V operator+(V a, V b) { return V(a.x + b.x); }
  friend WG_DEVICE V operator-(V a, V b) { return V(a.x - b.x); }
  friend WG_DEVICE V operator*(V a, V b) { return V(a.x * b.x); }
  friend WG_DEVICE bool operator>(V a, V b) { return a.x > b.x; }
  friend WG_DEVICE V select(bool mask, V a, V b) { return V(mask ? a.x : b.x); }
  friend WG_DEVICE V at_least(V a, V limit) { return V(fmaxf(a.x, limit.x)); }  // drops a NaN

  // Rounding the product costs as much as rounding `a` did. A subnormal result is zero.
  friend WG_DEVICE V exp(V a) { return V(estimate_exp2(a.x * float(1 / kLog2))); }

  // Rounded once where `a` is 1, as it is in the formula.
  friend WG_DEVICE V operator/(V a, V b) {
    const float r = estimate_reciprocal(b.x);
    return V(a.x * std::fma(r, std::fma(-r, b.x, 1.0f), r));
  }

  // One step gives both the root and its reciprocal. The cap keeps them finite at v = 0 or -0.
  friend WG_DEVICE Kink<V> locate_kink(V mu, V v) {
    const float r = fminf(estimate_inverse_root(std::fabs(v.x)), 0x1p127f), root = v.x * r;
    const float error = std::fma(-root, 0.5f * r, 0.5f), inverse = std::fma(r, error, r);
    const float t = fminf(std::fabs(mu.x) * inverse, float(kFarTail));
    return {V(std::fma(root, error, root)), V(v.x > 0 ? inverse : 0.0f), V(t), {V(0), V(0)}};
  }
};

// As activation_moments<Relu>, but that an infinite variance gives NaN.
WG_DEVICE Moments<float> branchless_relu(float mu, float v) {
  using V = Branchless;
  // The mean has a multiple of sigma and the variance is one of v, so this NaN reaches both.
  const auto m = Relu::moments(V(mu), V(nan_unless((mu == mu) & (v >= 0), v)), {});
  return {m.mean.x,        m.variance.x,   m.mean_mu.x, m.mean_v.x,
          m.variance_mu.x, m.variance_v.x, m.slope_v.x};
}

}  // namespace wg::cuda
