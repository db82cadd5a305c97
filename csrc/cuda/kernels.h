// The CUDA kernels, each instantiated for float and double. Every pointer is to device memory,
// and every method only enqueues work.
#pragma once

#include "arguments.h"

namespace wg::cuda {

// Where one call's kernels run. The bindings supply it.
struct Queue {
  void* stream = nullptr;
  // Work is split into about this many blocks. It is a constant, not a multiple of the GPU's
  // size, so that the order of every sum depends on the shapes alone.
  Index wanted_blocks = 2048;
  Index grid_limit = 0x7fffffff;

  // Uninitialised, aligned to 16 bytes, and valid for all that this call enqueues.
  virtual void* scratch(Index bytes) const = 0;

 protected:
  ~Queue() = default;
};

// How `mean`, `var` and their gradients are stored: as the type of the arithmetic, or in 16 bits.
enum class Format { kReal, kHalf, kBFloat };
enum class Half : std::uint16_t {};
enum class BFloat : std::uint16_t {};

template <class S>
inline constexpr Format format_of = std::is_same_v<S, Half>     ? Format::kHalf
                                    : std::is_same_v<S, BFloat> ? Format::kBFloat
                                                                : Format::kReal;

// Hidden<S> with S as a value, so that one compiled kernel serves all three formats.
struct StoredHidden {
  struct Matrix {
    const void* data;
    Index row_stride, column_stride;
  } mean, var;
  Index rows, units;
  Activation activation;
  Format format;

  template <class S>
  StoredHidden(const Hidden<S>& in)
      : mean{in.mean.data, in.mean.row_stride, in.mean.column_stride},
        var{in.var.data, in.var.row_stride, in.var.column_stride},
        rows(in.rows),
        units(in.units),
        activation(in.activation),
        format(format_of<S>) {}
};

struct StoredGradient {
  void *mean, *var;

  template <class S>
  StoredGradient(Pair<S> grad) : mean(grad.first), var(grad.second) {}
};

// cpu/kernels.h describes the arguments.
template <class T>
struct Kernels {
  const Queue& queue;

  void activation_moments(const Hidden<T>& in, bool central, Pair<T> out) const;
  void activation_moments_backward(const Hidden<T>& in, bool central, View<T> grad_first,
                                   View<T> grad_second, Pair<T> grad_hidden) const;

  void layer_moments(const Hidden<T>& in, LayerMoments<T*> out) const;
  void layer_moments_backward(const Hidden<T>& in, const LayerMoments<View<T>>& grad_out,
                              Pair<T> grad_hidden) const;

  void output_moments(const StoredHidden& in, const Weights<T>& weights, bool diagonal,
                      Pair<T> out) const;
  void output_moments_backward(const StoredHidden& in, const Weights<T>& weights,
                               const OutputGradient<T>& grad_out, StoredGradient grad_hidden,
                               Pair<T> grad_weights) const;

  void weighted_gram(const Responses<T>& in, T* gram, T* gated) const;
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
  void independent_probabilities(const IndependentLogits<T>& in, bool softmax, T* out) const;
  void independent_probabilities_backward(const IndependentLogits<T>& in, bool softmax,
                                          const T* grad_p, const T* p, Pair<T> grad) const;

  void correlated_cross_entropy(const CorrelatedLogits<T>& in, const Labels& labels,
                                const Tilts<T>& tilts, T* out,
                                const CorrelatedGradient<T>& slopes) const;
  void correlated_softmax(const CorrelatedLogits<T>& in, const Tilts<T>& tilts,
                          const SoftmaxAverages<T>& out) const;
  void correlated_softmax_backward(const CorrelatedLogits<T>& in, const T* grad_p,
                                   const CorrelatedGradient<T>& grad) const;

  void gaussian_kl(const KlOperands<T>& in, T* out) const;
  void gaussian_kl_backward(const KlOperands<T>& in, const T* grad_out,
                            T* const grad_operand[4]) const;
  // `tensors` is an array on the host.
  void total_gaussian_kl(const GaussianTensor<T>* tensors, Index count, T* out) const;
  void total_gaussian_kl_backward(const GaussianTensor<T>* tensors, Index count,
                                  const T* grad_out) const;
  void adam(const AdamTensor<T>* tensors, Index count, const T* kl_weight, T* kl_change) const;

  void kl_inverse(const KlInversion<T>& in, T* out, Pair<T> slopes) const;

  void standard_normal(Index rows, Index units, const Draws& draws, T* out) const;
  void conditional_moments(const Hidden<T>& in, const Weights<T>& weights, const Draws& draws,
                           Pair<T> out) const;
};

}  // namespace wg::cuda
