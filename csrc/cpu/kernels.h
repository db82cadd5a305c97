// The CPU kernels, each instantiated for float and double.
#pragma once

#include "arguments.h"

namespace wg::cpu {

// Runs body(0, context) to body(count - 1, context) at once. The bindings supply it, on torch's
// own thread pool.
void run_tasks(Index count, void (*body)(Index, void*), void* context);

// out = scale * (left right) * times, or with `add`, that plus what it held. With `square`, each
// entry of `right` is squared first. With `bfloat16`, both factors are then rounded to that; the
// sums are in float32 either way. `times` may have null data. No size is zero.
struct MatrixProduct {
  View<float> left, right, times;  // [rows, depth], [depth, columns] and [rows, columns]
  Index rows, depth, columns;
  bool square, add, bfloat16;
  float scale;
  float* out;
  Index out_stride;
};

void matrix_product(const MatrixProduct& product, int threads);

// Rounds a matrix, or its squares. Rows are padded, so `stride` must be a multiple of 16.
void round_to_bfloat16(const View<float>& from, Index rows, Index columns, bool square,
                       std::uint16_t* to, Index stride, int threads);

// The first layer of network_moments. A bias is a [units, 1] view, or has null data.
template <class T>
struct FirstLayer {
  View<T> x;  // [rows, inputs]
  Index rows, inputs;
  Weights<T> weights;
  View<T> bias_mean, bias_std;
  Activation activation;
};

template <class T>
struct FirstLayerGradient {
  T* x;
  Pair<T> weights, biases;
};

template <class T>
struct Kernels {
  int threads;

  void activation_moments(const Hidden<T>& in, bool central, Pair<T> out) const;
  void activation_moments_backward(const Hidden<T>& in, bool central, View<T> grad_first,
                                   View<T> grad_second, Pair<T> grad_hidden) const;

  void layer_moments(const Hidden<T>& in, LayerMoments<T*> out) const;
  void layer_moments_backward(const Hidden<T>& in, const LayerMoments<View<T>>& grad_out,
                              Pair<T> grad_hidden) const;

  void output_moments(const Hidden<T>& in, const Weights<T>& weights, bool diagonal,
                      Pair<T> out) const;
  void output_moments_backward(const Hidden<T>& in, const Weights<T>& weights,
                               const OutputGradient<T>& grad_out, Pair<T> grad_hidden,
                               Pair<T> grad_weights) const;

  void network_moments(const FirstLayer<T>& in, const Weights<T>& weights, bool diagonal,
                       Pair<T> out) const;
  void network_moments_backward(const FirstLayer<T>& in, const Weights<T>& weights,
                                const OutputGradient<T>& grad_out,
                                const FirstLayerGradient<T>& grad_first,
                                Pair<T> grad_weights) const;

  // G diag(variance) G^T, or its diagonal. With slopes, `gated` gets G times them.
  void weighted_gram(const Responses<T>& in, T* gram, T* gated) const;
  // A full `grad_gram` holds the gradient plus its transpose. With slopes, `gated` comes holding
  // its gradient, and is left as the forward pass wrote it.
  void weighted_gram_backward(const Responses<T>& in, const T* grad_gram, T* gated,
                              const ResponseGradient<T>& grad) const;

  void max_pool_moments(const Pooling<T>& in, Pair<T> out) const;
  void max_pool_moments_backward(const Pooling<T>& in, const T* grad_mean, const T* grad_var,
                                 Pair<T> grad) const;

  // Unless they are null, `slopes` get each row's derivatives by its M and Q.
  void error_probability(const Classification<T>& in, T* out, Pair<T> slopes) const;
  void diagonal_error_probability(const DiagonalClassification<T>& in, T* out,
                                  Pair<T> slopes) const;

  void independent_cross_entropy(const IndependentLogits<T>& in, const Labels& labels, T* out,
                                 Pair<T> slopes) const;
  // E[softmax], or else the chance that each class leads.
  void independent_probabilities(const IndependentLogits<T>& in, bool softmax, T* out) const;
  void independent_probabilities_backward(const IndependentLogits<T>& in, bool softmax,
                                          const T* grad_p, const T* p, Pair<T> grad) const;

  // M has been moved by the tilts already.
  void correlated_cross_entropy(const CorrelatedLogits<T>& in, const Labels& labels,
                                const Tilts<T>& tilts, T* out,
                                const CorrelatedGradient<T>& slopes) const;
  void correlated_softmax(const CorrelatedLogits<T>& in, const Tilts<T>& tilts,
                          const SoftmaxAverages<T>& out) const;
  void correlated_softmax_backward(const CorrelatedLogits<T>& in, const T* grad_p,
                                   const CorrelatedGradient<T>& grad) const;

  // The gradient of an operand of stride 0 is one number.
  void gaussian_kl(const KlOperands<T>& in, T* out) const;
  void gaussian_kl_backward(const KlOperands<T>& in, const T* grad_out,
                            T* const grad_operand[4]) const;
  void total_gaussian_kl(const GaussianTensor<T>* tensors, Index count, T* out) const;
  void total_gaussian_kl_backward(const GaussianTensor<T>* tensors, Index count,
                                  const T* grad_out) const;

  // One step in place, on a loss that also has `kl_weight` times the KL.
  void adam(const AdamTensor<T>* tensors, Index count, const T* kl_weight, T* kl_change) const;

  // `slopes` get the derivatives by the risk and by the budget.
  void kl_inverse(const KlInversion<T>& in, T* out, Pair<T> slopes) const;

  // out is [rows, draws.count, units].
  void standard_normal(Index rows, Index units, const Draws& draws, T* out) const;
  // Draws the hidden units, and gives each output's mean and variance given them, both
  // [rows, draws.count, outputs].
  void conditional_moments(const Hidden<T>& in, const Weights<T>& weights, const Draws& draws,
                           Pair<T> out) const;
};

}  // namespace wg::cpu
