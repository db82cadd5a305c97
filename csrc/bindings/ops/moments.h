// The moments of an activation, and of the outputs.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

template <class Device>
std::tuple<Tensor, Tensor> activation_moments(const Tensor& mean, const Tensor& var, Index kind,
                                              double parameter, bool central) {
  const Device device(mean);
  const Tensor first = allocate(mean.sizes(), mean), second = allocate(mean.sizes(), mean);
  with_real(mean, [&]<class T>(T) {
    device.template kernels<T>().activation_moments(hidden<T>(mean, var, kind, parameter), central,
                                                    outputs<T>(first, second));
  });
  return {first, second};
}

template <class Device>
Tensors activation_moments_backward(const Tensor& grad_first, const Tensor& grad_second,
                                    const Tensor& mean, const Tensor& var, Index kind,
                                    double parameter, bool central, Index needs) {
  const Device device(mean);
  expect("the first gradient", grad_first, mean.sizes(), mean);
  expect("the second gradient", grad_second, mean.sizes(), mean);
  const Gradients grad({mean, var}, needs);
  with_real(mean, [&]<class T>(T) {
    const auto in = hidden<T>(mean, var, kind, parameter);
    device.template kernels<T>().activation_moments_backward(in, central, view<T>(grad_first),
                                                             view<T>(grad_second), grad.pair<T>(0));
  });
  return grad.defined();
}

template <class Device>
std::tuple<Tensor, Tensor, Tensor> layer_moments(const Tensor& mean, const Tensor& var, Index kind,
                                                 double parameter) {
  const Device device(mean);
  const Tensor first = allocate(mean.sizes(), mean), variance = allocate(mean.sizes(), mean),
               slope = allocate(mean.sizes(), mean);
  with_real(mean, [&]<class T>(T) {
    device.template kernels<T>().layer_moments(
        hidden<T>(mean, var, kind, parameter),
        {output<T>(first), output<T>(variance), output<T>(slope)});
  });
  return {first, variance, slope};
}

template <class Device>
Tensors layer_moments_backward(const Tensor& grad_mean, const Tensor& grad_variance,
                               const Tensor& grad_slope, const Tensor& mean, const Tensor& var,
                               Index kind, double parameter, Index needs) {
  const Device device(mean);
  expect("the mean's gradient", grad_mean, mean.sizes(), mean);
  expect("the variance's gradient", grad_variance, mean.sizes(), mean);
  expect("the slope's gradient", grad_slope, mean.sizes(), mean);
  const Gradients grad({mean, var}, needs);
  with_real(mean, [&]<class T>(T) {
    const auto in = hidden<T>(mean, var, kind, parameter);
    device.template kernels<T>().layer_moments_backward(
        in, {view<T>(grad_mean), view<T>(grad_variance), view<T>(grad_slope)}, grad.pair<T>(0));
  });
  return grad.defined();
}

template <class Device>
std::tuple<Tensor, Tensor> output_moments(const Tensor& mean, const Tensor& var,
                                          const Tensor& weight_mean, const Tensor& weight_std,
                                          Index kind, double parameter, bool diagonal) {
  const Device device(mean);
  Tensor M, Q;
  Device::with_storage(mean, [&]<class S, class T>(S, T) {
    const auto in = hidden<S>(mean, var, kind, parameter);
    const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
    std::tie(M, Q) = allocate_moments(in.rows, weight_mean, diagonal);
    device.template kernels<T>().output_moments(in, layer, diagonal, outputs<T>(M, Q));
  });
  return {M, Q};
}

template <class Device>
Tensors output_moments_backward(const Tensor& grad_M, const Tensor& grad_Q, const Tensor& mean,
                                const Tensor& var, const Tensor& weight_mean,
                                const Tensor& weight_std, Index kind, double parameter,
                                bool diagonal, Index needs) {
  const Device device(mean);
  const Gradients grad({mean, var, weight_mean, weight_std}, needs);
  Device::with_storage(mean, [&]<class S, class T>(S, T) {
    const auto in = hidden<S>(mean, var, kind, parameter);
    const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
    const MomentGradients grad_out(grad_M, grad_Q, in.rows, weight_mean, diagonal);
    device.template kernels<T>().output_moments_backward(in, layer, grad_out.pointers<T>(),
                                                         grad.pair<S>(0), grad.pair<T>(2));
  });
  return grad.defined();
}

}  // namespace wg::bindings
