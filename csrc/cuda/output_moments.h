// What the kernels of output_moments share: their arguments, and which of them takes an input.
#pragma once

#include "cuda/hidden.h"
#include "cuda/sums.h"

namespace wg::cuda {

// The forward pass cuts the units into slices.
template <class T>
struct OutputProblem {
  StoredHidden in;
  Weights<T> weights;
  bool diagonal;
  int block_rows;
  Slices slices;
  Parts<T> M, Q;

  OutputProblem(const Queue& queue, const StoredHidden& in, const Weights<T>& weights,
                bool diagonal, int block_rows, const Slices& slices, Pair<T> out)
      : in(in),
        weights(weights),
        diagonal(diagonal),
        block_rows(block_rows),
        slices(slices),
        M(queue, out.first, slices.count, in.rows * weights.outputs),
        Q(queue, out.second, slices.count, M.size * (diagonal ? 1 : weights.outputs)) {}

  void finish(const Queue& queue) const { M.finish(queue), Q.finish(queue); }
};

// One slice's part of one row of the results. It drops what lies past the last output.
template <class T>
class RowWriter {
  Index q_;
  bool diagonal_;
  T *M_, *Q_;

 public:
  WG_DEVICE RowWriter(const OutputProblem<T>& p, Index slice, Index row)
      : q_(p.weights.outputs),
        diagonal_(p.diagonal),
        M_(p.M.of(slice) + row * q_),
        Q_(p.Q.of(slice) + row * q_ * (diagonal_ ? 1 : q_)) {}

  WG_DEVICE void output(Index i, T mean, T variance) const {
    if (i < q_) M_[i] = mean, Q_[diagonal_ ? i : i * q_ + i] = variance;
  }
  WG_DEVICE void covariance(Index i, Index k, T value) const {  // k < i
    if (i < q_) Q_[i * q_ + k] = Q_[k * q_ + i] = value;
  }
};

// The backward pass cuts the rows into slices. G is the gradient of Q plus its transpose.
template <class T>
struct GradientProblem {
  StoredHidden in;
  Weights<T> weights;
  OutputGradient<T> grad_out;
  StoredGradient grad_hidden;
  Index unit_blocks;
  Slices slices;
  Parts<T> grad_mean, grad_std;

  GradientProblem(const Queue& queue, const StoredHidden& in, const Weights<T>& weights,
                  const OutputGradient<T>& grad_out, StoredGradient grad_hidden, Index unit_blocks,
                  const Slices& slices, Pair<T> grad_weights)
      : in(in),
        weights(weights),
        grad_out(grad_out),
        grad_hidden(grad_hidden),
        unit_blocks(unit_blocks),
        slices(slices),
        grad_mean(queue, grad_weights.first, slices.count, weights.outputs * in.units),
        grad_std(queue, grad_weights.second, slices.count, grad_mean.size) {}

  void finish(const Queue& queue) const { grad_mean.finish(queue), grad_std.finish(queue); }

  // One entry, down the rows. One that does not exist is zero.
  struct Column {
    const T* data = nullptr;
    Index stride = 0;
    T scale = 1;
    WG_DEVICE T operator[](Index row) const { return data ? scale * data[row * stride] : T(0); }
  };
  WG_DEVICE Column grad_M_column(Index i) const {
    return i < weights.outputs ? Column{grad_out.M + i, weights.outputs} : Column{};
  }
  WG_DEVICE Column G_column(Index i, Index k) const {  // k <= i
    const Index q = weights.outputs;
    if (i >= q || (grad_out.diagonal && i != k)) return {};
    return grad_out.diagonal ? Column{grad_out.Q + i, q, 2} : Column{grad_out.Q + i * q + k, q * q};
  }

  WG_DEVICE T grad_M(Index row, Index i) const { return grad_out.M[row * weights.outputs + i]; }
  WG_DEVICE T G_diagonal(Index row, Index i) const {
    const Index q = weights.outputs;
    return grad_out.diagonal ? T(2) * grad_out.Q[row * q + i] : grad_out.Q[(row * q + i) * q + i];
  }
};

}  // namespace wg::cuda
