// The activations' formulas over one padded row. Kernels reach them through pointers, so each
// formula is compiled once and not once per kernel.
#pragma once

#include <array>

#include "cpu/tiles.h"

namespace wg::cpu {

// The rows of a block of moments, or of their gradients.
enum MomentRow { kMean, kVariance, kSecond, kMomentRows };

template <class T>
struct ActivationRows {
  // Rows to fetch while the arithmetic runs: a later call's mu and v and, going back, grad_mu and
  // grad_v.
  using Ahead = std::array<const T*, 4>;
  void (*moments)(const T* mu, const T* v, Index count, const Parameters<T>& parameters,
                  Block<T> out, const Ahead& ahead);
  // The chain rule. `both` holds the moments' gradients, and is left holding the moments. The
  // gradients of mu and v may be written over them.
  void (*pull_back)(const T* mu, const T* v, Index count, const Parameters<T>& parameters,
                    Block<T> both, Pair<T> grad, const Ahead& ahead);
  // The same two, with the slope E[phi'] in row kSecond.
  decltype(moments) layer_moments;
  decltype(pull_back) layer_pull_back;
  // phi = activation(mu + sigma * phi), and its square
  void (*sample)(const T* mu, const T* sigma, Index count, const Parameters<T>& parameters, T* phi,
                 T* squared);
};

template <class T>
ActivationRows<T> activation_rows(int kind);

}  // namespace wg::cpu
