// Written by tools/fit_gumbel_mixture.py, which says what the columns are.
#pragma once

#include "math/scalar.h"

namespace wg {

struct GumbelComponent {
  double weight, mean, variance;
  double tail;  // weight * exp(mean + variance / 2)
};

inline constexpr int kGumbelComponents = 5;

WG_INLINE constexpr GumbelComponent gumbel_component(int i) {
  constexpr GumbelComponent table[] = {
      {0.20322724511104318, -1.159418587557754, 0.16244789804096602, 0.0691397728033259},
      {0.44090089806036353, -0.5899845549346672, 0.26377145755063974, 0.2788631899857745},
      {0.2859531539838009, 0.05439847502524492, 0.45914932490756644, 0.3798593822870292},
      {0.06595899574495263, 0.7813707582019433, 0.8868655723120812, 0.2244912692610983},
      {0.003959707099839713, 1.482934046626355, 2.0041878436461253, 0.04752225018414916},
  };
  return table[i];
}

}  // namespace wg
