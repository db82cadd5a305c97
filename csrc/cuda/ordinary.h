// A float for formulas whose roots and divisors are known to lie far inside the normal range.
//
// CUDA rounds a root or a reciprocal correctly by one Newton step on the hardware's estimate, and
// branches to a slower routine for extreme arguments. Those branches keep the compiler from
// interleaving a pack's elements. This type takes the same step, and its user checks the range
// once for the whole pack.
#pragma once

#include "cuda/platform.h"
#include "math/scalar.h"

namespace wg::cuda {

struct Ordinary {
  float x;

  Ordinary() = default;
  WG_DEVICE explicit Ordinary(double value) : x(float(value)) {}
  WG_DEVICE explicit Ordinary(float value) : x(value) {}
  WG_DEVICE explicit Ordinary(int value) : x(float(value)) {}

  static WG_DEVICE bool has_root(float v) { return (v >= 0x1p-100f) & (v <= 0x1p100f); }

  using V = Ordinary;
  friend WG_DEVICE V operator-(V a) { return V(-a.x); }
  friend WG_DEVICE V operator+(V a, V b) { return V(a.x + b.x); }
  friend WG_DEVICE V operator-(V a, V b) { return V(a.x - b.x); }
  friend WG_DEVICE V operator*(V a, V b) { return V(a.x * b.x); }
  friend WG_DEVICE bool operator<(V a, V b) { return a.x < b.x; }
  friend WG_DEVICE bool operator>(V a, V b) { return a.x > b.x; }
  friend WG_DEVICE bool operator>=(V a, V b) { return a.x >= b.x; }
  friend WG_DEVICE bool operator==(V a, V b) { return a.x == b.x; }
  friend WG_DEVICE V select(bool mask, V a, V b) { return V(mask ? a.x : b.x); }
  friend WG_DEVICE V nan_unless(bool mask, V a) { return V(mask ? a.x : NAN); }
  friend WG_DEVICE V abs(V a) { return V(std::fabs(a.x)); }
  friend WG_DEVICE V exp(V a) { return V(std::exp(a.x)); }

  // Rounded once where `a` is 1, as it is in the formulas that use this type.
  friend WG_DEVICE V operator/(V a, V b) {
    const float r = estimate_reciprocal(b.x);
    return V(a.x * std::fma(r, std::fma(-r, b.x, 1.0f), r));
  }
  friend WG_DEVICE V sqrt(V a) {
    const float r = estimate_inverse_root(a.x), root = a.x * r;
    return V(std::fma(std::fma(-root, root, a.x), 0.5f * r, root));
  }
};

}  // namespace wg::cuda
