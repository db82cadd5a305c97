// The ops that every device has: each file of ops/ checks and allocates for them, once.
//
// A Device is made from a tensor and lives for one call. It has
//   kernels<T>()                 an object with the methods of cpu/kernels.h
//   with_storage(mean, f)        calls f(S{}, T{}): mean and var hold S, and the arithmetic is in T
//   check_labels(target, q)
// Bit i of `needs` asks a backward op for the gradient of input i.
#pragma once

#include <torch/library.h>

#include "bindings/ops/adam.h"
#include "bindings/ops/kl.h"
#include "bindings/ops/kl_inverse.h"
#include "bindings/ops/moments.h"
#include "bindings/ops/pooling.h"
#include "bindings/ops/probability.h"
#include "bindings/ops/sampling.h"
#include "bindings/ops/softmax.h"
#include "bindings/ops/weighted_gram.h"

namespace wg::bindings {

// Each schema is inferred from its function.
template <class Device, class F>
void add_op(torch::Library& library, const char* name, F function) {
  library.def(name, torch::dispatch(Device::kKey, function));
}

template <class Device>
void add_shared_ops(torch::Library& library) {
  add_op<Device>(library, "activation_moments", activation_moments<Device>);
  add_op<Device>(library, "activation_moments_backward", activation_moments_backward<Device>);
  add_op<Device>(library, "layer_moments", layer_moments<Device>);
  add_op<Device>(library, "layer_moments_backward", layer_moments_backward<Device>);
  add_op<Device>(library, "output_moments", output_moments<Device>);
  add_op<Device>(library, "output_moments_backward", output_moments_backward<Device>);
  add_op<Device>(library, "weighted_gram", weighted_gram<Device>);
  add_op<Device>(library, "weighted_gram_backward", weighted_gram_backward<Device>);
  add_op<Device>(library, "max_pool_moments", max_pool_moments<Device>);
  add_op<Device>(library, "max_pool_moments_backward", max_pool_moments_backward<Device>);
  add_op<Device>(library, "error_probability", error_probability<Device>);
  add_op<Device>(library, "factored_error_probability", factored_error_probability<Device>);
  add_op<Device>(library, "diagonal_error_probability", diagonal_error_probability<Device>);
  add_op<Device>(library, "independent_cross_entropy", independent_cross_entropy<Device>);
  add_op<Device>(library, "independent_probabilities", independent_probabilities<Device>);
  add_op<Device>(library, "independent_probabilities_backward",
                 independent_probabilities_backward<Device>);
  add_op<Device>(library, "correlated_cross_entropy", correlated_cross_entropy<Device>);
  add_op<Device>(library, "correlated_softmax", correlated_softmax<Device>);
  add_op<Device>(library, "correlated_softmax_backward", correlated_softmax_backward<Device>);
  add_op<Device>(library, "gaussian_kl", gaussian_kl<Device>);
  add_op<Device>(library, "gaussian_kl_backward", gaussian_kl_backward<Device>);
  add_op<Device>(library, "total_gaussian_kl", total_gaussian_kl<Device>);
  add_op<Device>(library, "total_gaussian_kl_backward", total_gaussian_kl_backward<Device>);
  add_op<Device>(library, "adam", adam<Device>);
  add_op<Device>(library, "kl_inverse", kl_inverse<Device>);
  add_op<Device>(library, "invkl_objective", invkl_objective<Device>);
  add_op<Device>(library, "standard_normal", standard_normal<Device>);
  add_op<Device>(library, "conditional_moments", conditional_moments<Device>);
}

}  // namespace wg::bindings
