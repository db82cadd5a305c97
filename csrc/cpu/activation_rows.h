// The activations' formulas over one padded row. Kernels reach them through pointers, so each
// formula is compiled once and not once per kernel.
#pragma once

#include <array>

#include "cpu/tiles.h"

namespace wg::cpu {

// The rows of a block of moments.
enum MomentRow { kMean, kVariance, kSecond, kMeanMu, kMeanV, kVarianceMu, kVarianceV, kMomentRows };

template <class T>
struct ActivationRows {
  // Rows to fetch while the arithmetic runs: two that a later call will read and, along with the
  // derivatives, two that gradients will be written to.
  using Ahead = std::array<const T*, 4>;
  using Evaluate = void (*)(const T* mu, const T* v, Index count, T parameter, Block<T> out,
                            const Ahead& ahead);
  Evaluate moments;                  // fills the first three rows
  Evaluate moments_and_derivatives;  // fills them all
  // phi = activation(mu + sigma * phi), and its square
  void (*sample)(const T* mu, const T* sigma, Index count, T parameter, T* phi, T* squared);
};

template <class T>
ActivationRows<T> activation_rows(int kind);

// The gradients of mu and v, from those of the first three rows of `moments`.
template <class T>
WG_INLINE void pull_back_row(Block<const T> moments, const T* by_mean, const T* by_variance,
                             const T* by_second, Index count, T* by_mu, T* by_v) {
  using V = Vec<T>;
  for (Index j = 0; j < count; j += V::size) {
    const auto row = [&](int which) { return V::load(moments[which] + j); };
    const Moments<V> m{row(kMean),       V(0),           row(kMeanMu), row(kMeanV),
                       row(kVarianceMu), row(kVarianceV)};
    const auto by =
        pull_back(m, V::load(by_mean + j), V::load(by_variance + j), V::load(by_second + j));
    by.mu.store(by_mu + j);
    by.v.store(by_v + j);
  }
}

}  // namespace wg::cpu
