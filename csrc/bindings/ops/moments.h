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
Tensors activation_moments_backward(const Tensor& by_first, const Tensor& by_second,
                                    const Tensor& mean, const Tensor& var, Index kind,
                                    double parameter, bool central, Index needs) {
  const Device device(mean);
  expect("the first gradient", by_first, mean.sizes(), mean);
  expect("the second gradient", by_second, mean.sizes(), mean);
  const Gradients by({mean, var}, needs);
  with_real(mean, [&]<class T>(T) {
    const auto in = hidden<T>(mean, var, kind, parameter);
    device.template kernels<T>().activation_moments_backward(in, central, view<T>(by_first),
                                                             view<T>(by_second), by.pair<T>(0));
  });
  return by.defined();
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
Tensors layer_moments_backward(const Tensor& by_mean, const Tensor& by_variance,
                               const Tensor& by_slope, const Tensor& mean, const Tensor& var,
                               Index kind, double parameter, Index needs) {
  const Device device(mean);
  expect("the mean's gradient", by_mean, mean.sizes(), mean);
  expect("the variance's gradient", by_variance, mean.sizes(), mean);
  expect("the slope's gradient", by_slope, mean.sizes(), mean);
  const Gradients by({mean, var}, needs);
  with_real(mean, [&]<class T>(T) {
    const auto in = hidden<T>(mean, var, kind, parameter);
    device.template kernels<T>().layer_moments_backward(
        in, {view<T>(by_mean), view<T>(by_variance), view<T>(by_slope)}, by.pair<T>(0));
  });
  return by.defined();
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
Tensors output_moments_backward(const Tensor& by_M, const Tensor& by_Q, const Tensor& mean,
                                const Tensor& var, const Tensor& weight_mean,
                                const Tensor& weight_std, Index kind, double parameter,
                                bool diagonal, Index needs) {
  const Device device(mean);
  const Gradients by({mean, var, weight_mean, weight_std}, needs);
  Device::with_storage(mean, [&]<class S, class T>(S, T) {
    const auto in = hidden<S>(mean, var, kind, parameter);
    const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
    const MomentGradients by_out(by_M, by_Q, in.rows, weight_mean, diagonal);
    device.template kernels<T>().output_moments_backward(in, layer, by_out.pointers<T>(),
                                                         by.pair<S>(0), by.pair<T>(2));
  });
  return by.defined();
}

}  // namespace wg::bindings
