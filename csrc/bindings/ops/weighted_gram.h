// A layer's part of Q in the downward pass. These ops write to tensors that they are given.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

// Owns what a Responses points to.
template <class T>
struct CheckedResponses {
  Tensor response;
  Responses<T> in;
  std::vector<Index> gram_shape;
  T* gated = nullptr;

  CheckedResponses(const Tensor& variance, const std::optional<Tensor>& slope, const Tensor& G,
                   bool diagonal, const std::optional<Tensor>& gated_tensor)
      : response(G.dim() && G.stride(-1) == 1 ? G : G.contiguous()) {
    expect_matrix("variance", variance);
    TORCH_CHECK_VALUE(G.dim() >= 2, "response must have rows and columns");
    TORCH_CHECK_VALUE(bool(slope) == bool(gated_tensor), "slope and gated go together");
    const Index rows = variance.size(0), q = G.size(-2), units = variance.size(1);
    const bool shared = G.dim() == 2;
    expect("response", G, at::IntArrayRef({rows, q, units}).slice(shared), variance);
    if (slope) {
      expect("slope", *slope, {rows, units}, variance);
      gated = dense_output<T>("gated", *gated_tensor, {rows * q, units}, variance);
    }
    in = {view<T>(variance),
          view<T>(slope),
          input<T>(response),
          shared ? 0 : response.stride(0),
          response.stride(-2),
          rows,
          q,
          units,
          shared,
          diagonal};
    gram_shape = diagonal ? std::vector{rows, q} : std::vector{rows, q, q};
  }
};

template <class Device>
void weighted_gram(const Tensor& variance, const std::optional<Tensor>& slope,
                   const Tensor& response, bool diagonal, const Tensor& gram,
                   const std::optional<Tensor>& gated) {
  const Device device(variance);
  with_real(variance, [&]<class T>(T) {
    const CheckedResponses<T> layer(variance, slope, response, diagonal, gated);
    T* out = dense_output<T>("gram", gram, layer.gram_shape, variance);
    device.template kernels<T>().weighted_gram(layer.in, out, layer.gated);
  });
}

template <class Device>
void weighted_gram_backward(const Tensor& grad_gram, const Tensor& variance,
                            const std::optional<Tensor>& slope, const Tensor& response,
                            bool diagonal, const std::optional<Tensor>& gated,
                            const Tensor& grad_variance, const std::optional<Tensor>& grad_slope,
                            const Tensor& grad_response) {
  const Device device(variance);
  with_real(variance, [&]<class T>(T) {
    const CheckedResponses<T> layer(variance, slope, response, diagonal, gated);
    expect("the gradient of the result", grad_gram, layer.gram_shape, variance);
    TORCH_CHECK_VALUE(bool(slope) == bool(grad_slope), "slope and grad_slope go together");
    const Tensor incoming =
        (diagonal ? grad_gram : grad_gram.add(grad_gram.transpose(1, 2))).contiguous();
    const ResponseGradient<T> grad{
        dense_output<T>("grad_variance", grad_variance, variance.sizes(), variance),
        slope ? dense_output<T>("grad_slope", *grad_slope, variance.sizes(), variance) : nullptr,
        dense_output<T>("grad_response", grad_response, response.sizes(), variance)};
    device.template kernels<T>().weighted_gram_backward(layer.in, input<T>(incoming), layer.gated,
                                                        grad);
  });
}

}  // namespace wg::bindings
