// The first layer of network_moments for many inputs, with the vectors along them, so that the
// weights are read as they lie. It serves small problems: large ones go to matrix products.
#pragma once

#include "cpu/contraction.h"
#include "cpu/products.h"

namespace wg::cpu {

template <class T>
class ManyInputs final : public Source<T> {
  const FirstLayer<T>& in_;
  const FirstLayerGradient<T> grad_;
  const Index p_ = in_.inputs, depth_ = padded<T>(p_);
  const bool shared_std_ = in_.weights.std.column_stride == 0;    // by a unit's inputs
  Tile<T> means_copy_, variances_, grad_means_, grad_variances_;  // [units, inputs]
  Tile<T> x_copy_, squares_, grad_x_;                             // [rows, inputs]
  Tile<T> mu_, v_, grad_biases_;
  Block<const T> means_{}, x_{};
  Index unit_ = 0, count_ = 0;

  static T bias(const View<T>& view, Index unit) { return view.data ? view(unit, 0) : T(0); }

 public:
  ManyInputs(const FirstLayer<T>& in, FirstLayerGradient<T> grad, TileShape shape)
      : in_(in),
        grad_(grad),
        means_copy_(shape.span, depth_),
        variances_(!shared_std_ || grad.x ? shape.span : 0, depth_),
        grad_means_(grad.weights.first ? shape.span : 0, depth_),
        grad_variances_(grad.weights.second ? shape.span : 0, depth_),
        x_copy_(shape.rows, depth_),
        squares_(shape.rows, depth_),
        grad_x_(shape.rows, depth_),
        mu_(shape.rows, shape.span),
        v_(shape.rows, shape.span),
        grad_biases_(2, shape.span) {}

  void begin(Index unit, Index count) override {
    unit_ = unit, count_ = count;
    means_ = window<T>(in_.weights.mean, unit, count, 0, p_, means_copy_);
    if (!shared_std_ || grad_.x) {
      const Block<const T> stds = window<T>(in_.weights.std, unit, count, 0, p_, variances_);
      for (Index j = 0; j < count; ++j) multiply(stds[j], stds[j], depth_, variances_[j]);
    }
    if (grad_.weights.first) grad_means_.clear(count);
    if (grad_.weights.second) grad_variances_.clear(count);
    grad_biases_.clear(2);
  }

  Preactivations<T> rows(Index row, Index rows) override {
    x_ = window<T>(in_.x, row, rows, 0, p_, x_copy_);
    mu_.clear(rows), v_.clear(rows);
    for (Index r = 0; r < rows; ++r) {
      multiply(x_[r], x_[r], depth_, squares_[r]);
      T norm = 0;
      if (shared_std_) add_dots<T>({x_[r], 0}, 1, {x_[r], 0}, 1, depth_, &norm, 0);
      for (Index j = 0, unit = unit_; j < count_; ++j, ++unit) {
        mu_[r][j] = bias(in_.bias_mean, unit);
        v_[r][j] = square(bias(in_.bias_std, unit)) + norm * square(in_.weights.std(unit, 0));
      }
    }
    add_dots<T>(x_, rows, means_, count_, depth_, mu_.data, mu_.stride);
    if (!shared_std_) add_dots<T>(squares_, rows, variances_, count_, depth_, v_.data, v_.stride);
    return {mu_, v_, mu_, v_};
  }

  std::array<Block<T>, 2> destination(Index) override { return {mu_, v_}; }

  void take(Index row, Index rows, Block<T> grad_mu, Block<T> grad_v) override {
    const View<T> by_mu{grad_mu.data, grad_mu.stride, 1}, by_v{grad_v.data, grad_v.stride, 1};
    if (grad_.weights.first)
      add_transposed_product<T>(by_mu, count_, rows, x_, depth_, grad_means_);
    if (grad_.weights.second)
      add_transposed_product<T>(by_v, count_, rows, squares_, depth_, grad_variances_);
    for (Index r = 0; r < rows; ++r)
      add_row(grad_mu[r], count_, grad_biases_[0]), add_row(grad_v[r], count_, grad_biases_[1]);
    if (!grad_.x) return;
    const Block<T> grad_squares = squares_;  // free by now
    set_product<T>(by_mu, rows, count_, means_, depth_, grad_x_);
    set_product<T>(by_v, rows, count_, variances_, depth_, grad_squares);
    for (Index r = 0; r < rows; ++r) {
      multiply(grad_squares[r], x_[r], depth_, grad_squares[r], T(2));
      add_row(grad_squares[r], p_, grad_x_[r]);
      add_row(grad_x_[r], p_, grad_.x + (row + r) * p_);
    }
  }

  void end() override {
    for (Index j = 0, unit = unit_; j < count_; ++j, ++unit) {
      if (grad_.weights.first) std::copy_n(grad_means_[j], p_, grad_.weights.first + unit * p_);
      if (grad_.weights.second) {
        const T* stds = window<T>(in_.weights.std, unit, 1, 0, p_, x_copy_).data;
        multiply(grad_variances_[j], stds, depth_, grad_variances_[j], T(2));
        std::copy_n(grad_variances_[j], p_, grad_.weights.second + unit * p_);
      }
      if (grad_.biases.first) grad_.biases.first[unit] = grad_biases_[0][j];
      if (grad_.biases.second)
        grad_.biases.second[unit] = 2 * in_.bias_std(unit, 0) * grad_biases_[1][j];
    }
  }
};

}  // namespace wg::cpu
