// The KL divergence between Gaussians: of one tensor, and of a whole network.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

// Each operand has no dimensions, or the shape that all the others with dimensions have.
template <class F>
void with_kl_operands(Tensors operands, F f) {
  Tensor shaped = operands[0];
  for (const Tensor& t : operands) shaped = t.dim() > 0 ? t : shaped;
  with_real(shaped, [&]<class T>(T) {
    KlOperands<T> in{{}, {}, shaped.numel()};
    for (int i = 0; i < 4; ++i) {
      in.stride[i] = operands[i].dim() > 0;
      expect("an operand", operands[i], in.stride[i] ? shaped.sizes() : at::IntArrayRef{}, shaped);
      operands[i] = operands[i].contiguous();
      in.data[i] = input<T>(operands[i]);
    }
    f(in);
  });
}

template <class Device>
Tensor gaussian_kl(const Tensor& mean, const Tensor& std, const Tensor& prior_mean,
                   const Tensor& prior_std) {
  const Device device(mean);
  const Tensor out = allocate({}, mean);
  with_kl_operands({mean, std, prior_mean, prior_std}, [&]<class T>(const KlOperands<T>& in) {
    device.template kernels<T>().gaussian_kl(in, output<T>(out));
  });
  return out;
}

template <class Device>
Tensors gaussian_kl_backward(const Tensor& grad_out, const Tensor& mean, const Tensor& std,
                             const Tensor& prior_mean, const Tensor& prior_std, Index needs) {
  const Device device(mean);
  expect("the gradient", grad_out, {}, mean);
  const Gradients grad({mean, std, prior_mean, prior_std}, needs);
  with_kl_operands({mean, std, prior_mean, prior_std}, [&]<class T>(const KlOperands<T>& in) {
    T* const out[] = {grad.at<T>(0), grad.at<T>(1), grad.at<T>(2), grad.at<T>(3)};
    device.template kernels<T>().gaussian_kl_backward(in, input<T>(grad_out), out);
  });
  return grad.defined();
}

// Calls f(tensors) with each Gaussian tensor's pointers. The first `log_std_ratios.size()` of them
// have a learned deviation.
template <class F>
void with_gaussians(at::TensorList means, at::TensorList log_std_ratios, at::TensorList prior_means,
                    at::TensorList prior_stds, F f) {
  const std::size_t count = means.size();
  TORCH_CHECK_VALUE(
      prior_means.size() == count && prior_stds.size() == count && log_std_ratios.size() <= count,
      "each mean must have one prior, and at most one log_std_ratio");
  with_real(means[0], [&]<class T>(T) {
    DenseInputs<T> read(means[0]);
    std::vector<GaussianTensor<T>> tensors(count);
    for (std::size_t i = 0; i < count; ++i) {
      const at::IntArrayRef shape = means[i].sizes();
      tensors[i].size = means[i].numel();
      tensors[i].mean = read("a mean", means[i], shape);
      tensors[i].prior_mean = read("a prior_mean", prior_means[i], shape);
      tensors[i].prior_std = read("a prior_std", prior_stds[i], {});
      if (i < log_std_ratios.size())
        tensors[i].log_std_ratio = read("a log_std_ratio", log_std_ratios[i], shape);
    }
    f(tensors);
  });
}

inline const Tensor& first_mean(at::TensorList means) {
  TORCH_CHECK_VALUE(!means.empty(), "means is empty, but must hold a tensor");
  return means[0];
}

template <class Device>
Tensor total_gaussian_kl(at::TensorList means, at::TensorList log_std_ratios,
                         at::TensorList prior_means, at::TensorList prior_stds) {
  const Device device(first_mean(means));
  const Tensor out = allocate({}, means[0]);
  with_gaussians(means, log_std_ratios, prior_means, prior_stds,
                 [&]<class T>(std::vector<GaussianTensor<T>>& tensors) {
                   device.template kernels<T>().total_gaussian_kl(tensors.data(), tensors.size(),
                                                                  output<T>(out));
                 });
  return out;
}

// The gradients of the means, and then those of the ratios.
template <class Device>
Tensors total_gaussian_kl_backward(const Tensor& grad_out, at::TensorList means,
                                   at::TensorList log_std_ratios, at::TensorList prior_means,
                                   at::TensorList prior_stds) {
  const Device device(first_mean(means));
  expect("the gradient", grad_out, {}, means[0]);
  Tensors grad;
  for (const Tensor& t : means) grad.push_back(allocate(t.sizes(), t));
  for (const Tensor& t : log_std_ratios) grad.push_back(allocate(t.sizes(), t));
  with_gaussians(means, log_std_ratios, prior_means, prior_stds,
                 [&]<class T>(std::vector<GaussianTensor<T>>& tensors) {
                   const std::size_t count = tensors.size();
                   for (std::size_t i = 0; i < count; ++i)
                     tensors[i].grad.first = output<T>(grad[i]);
                   for (std::size_t i = count; i < grad.size(); ++i)
                     tensors[i - count].grad.second = output<T>(grad[i]);
                   device.template kernels<T>().total_gaussian_kl_backward(tensors.data(), count,
                                                                           input<T>(grad_out));
                 });
  return grad;
}

}  // namespace wg::bindings
