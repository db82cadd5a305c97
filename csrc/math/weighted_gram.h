// The chain rule through G diag(r) G^T and G diag(slope), one unit at a time.
#pragma once

#include "math/scalar.h"

namespace wg {

// The gradients of a unit's r and slope, which are sums over the outputs.
template <class V>
class UnitGradient {
  V twice_variance_ = V(0), slope_ = V(0);

 public:
  // Returns the gradient of the output's response g. With S the first product's gradient plus its
  // transpose, h is this entry of S G. `from_below` is the second product's gradient.
  WG_INLINE V add_output(V g, V h, V from_below, V r, V slope) {
    twice_variance_ = twice_variance_ + h * g, slope_ = slope_ + from_below * g;
    return h * r + from_below * slope;
  }
  WG_INLINE V variance() const { return V(0.5) * twice_variance_; }
  WG_INLINE V slope() const { return slope_; }
};

}  // namespace wg
