// The inverse of the binary KL. Each op gives the result, and its slopes by the two arguments.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

template <class Device>
Tensors invert_kl(const Tensor& risk, const Tensor& budget, bool single, double cost,
                  Index examples) {
  const Device device(risk);
  expect("budget", budget, risk.sizes(), risk);
  const Tensor risks = risk.contiguous(), budgets = budget.contiguous();
  Tensors out;
  for (int i = 0; i < 3; ++i) out.push_back(allocate(risk.sizes(), risk));
  with_real(risk, [&]<class T>(T) {
    const KlInversion<T> in{input<T>(risks), input<T>(budgets), risk.numel(), single, cost,
                            examples};
    device.template kernels<T>().kl_inverse(in, output<T>(out[0]), outputs<T>(out[1], out[2]));
  });
  return out;
}

template <class Device>
Tensors kl_inverse(const Tensor& risk, const Tensor& budget, bool single) {
  return invert_kl<Device>(risk, budget, single, 0, 0);
}

template <class Device>
Tensors invkl_objective(const Tensor& risk, const Tensor& kl, double cost, Index examples) {
  TORCH_CHECK_VALUE(examples > 0, "examples is ", examples, ", but must be positive");
  return invert_kl<Device>(risk, kl, false, cost, examples);
}

}  // namespace wg::bindings
