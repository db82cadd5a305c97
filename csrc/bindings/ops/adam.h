// A step of Adam, in place, that also adds the KL's gradient.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

// Each parameter has an entry in every list but the priors', which have one for each mean. Returns
// the change in the KL.
template <class Device>
Tensor adam(const Tensor& kl_weight, at::TensorList values, at::TensorList grads,
            at::TensorList averages, at::TensorList squares, at::TensorList prior_means,
            at::TensorList prior_stds, at::IntArrayRef roles, at::IntArrayRef steps,
            at::ArrayRef<double> rates) {
  const Device device(kl_weight);
  const std::size_t count = values.size(), means = std::ranges::count(roles, Index(KlRole::kMean));
  for (const std::size_t size :
       {grads.size(), averages.size(), squares.size(), roles.size(), steps.size(), rates.size()})
    TORCH_CHECK_VALUE(size == count, "each parameter must have one entry in each list");
  TORCH_CHECK_VALUE(prior_means.size() == means && prior_stds.size() == means,
                    "each mean must have one prior");
  expect("kl_weight", kl_weight, {}, kl_weight);
  const Tensor change = allocate({}, kl_weight);
  with_real(kl_weight, [&]<class T>(T) {
    DenseInputs<T> read(kl_weight);
    std::vector<AdamTensor<T>> tensors(count);
    for (std::size_t i = 0, prior = 0; i < count; ++i) {
      const at::IntArrayRef shape = values[i].sizes();
      AdamTensor<T>& tensor = tensors[i];
      tensor.value = dense_output<T>("a parameter", values[i], shape, kl_weight);
      tensor.average = dense_output<T>("an average", averages[i], shape, kl_weight);
      tensor.square = dense_output<T>("a square", squares[i], shape, kl_weight);
      tensor.grad = read("a gradient", grads[i], shape);
      tensor.size = values[i].numel();
      tensor.rates = AdamRates<T>::at(rates[i], steps[i]);
      tensor.role = KlRole(roles[i]);
      if (tensor.role != KlRole::kMean) continue;
      tensor.prior_mean = read("a prior_mean", prior_means[prior], shape);
      tensor.prior_std = read("a prior_std", prior_stds[prior++], {});
    }
    device.template kernels<T>().adam(tensors.data(), count, input<T>(kl_weight),
                                      output<T>(change));
  });
  return change;
}

}  // namespace wg::bindings
