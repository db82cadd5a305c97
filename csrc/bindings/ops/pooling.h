// The moments of each window's largest entry. Inputs are [planes, depth, height, width], and `axes`
// has each of those three axes' windows, taps, stride, padding and dilation.
#pragma once

#include "bindings/tensors.h"
#include "math/maximum.h"

namespace wg::bindings {

template <class T>
Pooling<T> pooling(DenseInputs<T>& dense, const Tensor& mean, const Tensor& var, const Tensor& rule,
                   at::IntArrayRef axes) {
  TORCH_CHECK_VALUE(mean.dim() == 4 && axes.size() == 15, "there must be three axes to pool");
  const Index nodes = std::min<Index>(rule.size(-1), kMostMaximumNodes);
  Pooling<T> in{dense("mean", mean, mean.sizes()),
                dense("var", var, mean.sizes()),
                mean.size(0),
                {},
                dense("rule", rule, {2, nodes}),
                int(nodes)};
  for (int axis = 0; axis < 3; ++axis) {
    const auto n = axes.slice(5 * axis, 5);
    TORCH_CHECK_VALUE(std::min({n[0], n[1], n[2], n[4]}) > 0, "a window's sizes must be positive");
    in.axes[axis] = {mean.size(axis + 1), n[0], n[1], n[2], n[3], n[4]};
  }
  return in;
}

template <class T>
std::array<Index, 4> pooled_shape(const Pooling<T>& in) {
  return {in.planes, in.axes[0].windows, in.axes[1].windows, in.axes[2].windows};
}

template <class Device>
std::tuple<Tensor, Tensor> max_pool_moments(const Tensor& mean, const Tensor& var,
                                            const Tensor& rule, at::IntArrayRef axes) {
  const Device device(mean);
  Tensor top, spread;
  with_real(mean, [&]<class T>(T) {
    DenseInputs<T> dense(mean);
    const auto in = pooling(dense, mean, var, rule, axes);
    top = allocate(pooled_shape(in), mean), spread = allocate(pooled_shape(in), mean);
    device.template kernels<T>().max_pool_moments(in, outputs<T>(top, spread));
  });
  return {top, spread};
}

template <class Device>
Tensors max_pool_moments_backward(const Tensor& grad_mean, const Tensor& grad_var,
                                  const Tensor& mean, const Tensor& var, const Tensor& rule,
                                  at::IntArrayRef axes) {
  const Device device(mean);
  const Gradients grad({mean, mean}, 3);
  with_real(mean, [&]<class T>(T) {
    DenseInputs<T> dense(mean);
    const auto in = pooling(dense, mean, var, rule, axes);
    device.template kernels<T>().max_pool_moments_backward(
        in, dense("the gradient", grad_mean, pooled_shape(in)),
        dense("the gradient", grad_var, pooled_shape(in)), grad.pair<T>(0));
  });
  return grad.defined();
}

}  // namespace wg::bindings
