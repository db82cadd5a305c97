// Written by tools/fit_gumbel.py, which says what the numbers are.
#pragma once

#include "math/scalar.h"

namespace wg {

inline constexpr double kGumbelMean = -1.6361835607086561;
inline constexpr double kGumbelVariance = 0.6014148268862747;
inline constexpr double kGumbelFirst = 3.8013799350199546;
inline constexpr double kGumbelSecond = -3.8161458973290854;
inline constexpr int kGumbelDegree = 8;

WG_INLINE constexpr double gumbel_hermite(int j) {
  constexpr double table[] = {1.0147659623091307,    0.32010017001706714,   0.12409709420022563,
                              0.03871341747851109,   0.009264299350377675,  0.002089702825341988,
                              0.0004886953455606191, 8.319216037233623e-05, 9.167021552958232e-06};
  return table[j];
}

}  // namespace wg
