// The contraction of cpu/contraction.h, on mu and v made tile by tile from x, so that nothing of
// size rows x units exists. A bias is one more input, always 1.
#include "cpu/contraction.h"
#include "cpu/products.h"

namespace wg::cpu {
namespace {

// x with that extra column, and its square.
template <class T>
struct Inputs {
  Index depth;
  std::vector<T> plain, squared;

  explicit Inputs(const FirstLayer<T>& in)
      : depth(in.inputs + (in.bias_mean.data || in.bias_std.data)),
        plain(in.rows * depth, T(1)),
        squared(plain) {
    for (Index r = 0; r < in.rows; ++r) {
      for (Index k = 0; k < in.inputs; ++k) {
        plain[r * depth + k] = in.x(r, k);
        squared[r * depth + k] = square(in.x(r, k));
      }
    }
  }
  View<T> from(const std::vector<T>& values, Index row) const {
    return {values.data() + row * depth, depth, 1};
  }
};

template <class T>
View<T> transposed(const View<T>& view) {
  static constexpr T zero = 0;
  return view.data ? View<T>{view.data, view.column_stride, view.row_stride} : View<T>{&zero, 0, 0};
}

template <class T>
class Computed final : public Source<T> {
  const FirstLayer<T>& in_;
  const Inputs<T>& x_;
  FirstLayerGradient<T> by_;
  WeightTile<T> w_, by_w_;  // [inputs, units]
  Tile<T> mu_, v_, by_squared_;
  Index unit_ = 0, count_ = 0, width_ = 0;

  bool wants_means() const { return by_.weights.first || by_.biases.first; }
  bool wants_stds() const { return by_.weights.second || by_.biases.second; }

 public:
  Computed(const FirstLayer<T>& in, const Inputs<T>& x, FirstLayerGradient<T> by, TileShape shape)
      : in_(in),
        x_(x),
        by_(by),
        w_(x.depth, shape.span),
        by_w_(x.depth, shape.span),
        mu_(shape.rows, shape.span),
        v_(shape.rows, shape.span),
        by_squared_(shape.rows, in.inputs) {}

  void begin(Index unit, Index count) override {
    unit_ = unit, count_ = count, width_ = padded<T>(count);
    w_.load(transposed(in_.weights.mean), transposed(in_.weights.std), in_.inputs, unit, count);
    if (x_.depth > in_.inputs)
      w_.load(transposed(in_.bias_mean), transposed(in_.bias_std), 1, unit, count, in_.inputs);
    if (wants_means()) by_w_.mean.clear(x_.depth);
    if (wants_stds()) by_w_.variance.clear(x_.depth);
  }

  Preactivations<T> rows(Index row, Index rows) override {
    set_product<T>(x_.from(x_.plain, row), rows, x_.depth, w_.mean, width_, mu_);
    set_product<T>(x_.from(x_.squared, row), rows, x_.depth, w_.variance, width_, v_);
    return {mu_, v_, mu_, v_};
  }

  std::array<Block<T>, 2> destination(Index) override { return {mu_, v_}; }

  void take(Index row, Index rows, Block<T> by_mu, Block<T> by_v) override {
    if (wants_means())
      add_transposed_product<T>(x_.from(x_.plain, row), x_.depth, rows, by_mu, width_, by_w_.mean);
    if (wants_stds())
      add_transposed_product<T>(x_.from(x_.squared, row), x_.depth, rows, by_v, width_,
                                by_w_.variance);
    if (!by_.x) return;
    const Index p = in_.inputs;
    T* by_x = by_.x + row * p;
    by_squared_.clear(rows);
    add_dots<T>(by_mu, rows, w_.mean, p, width_, by_x, p);
    add_dots<T>(by_v, rows, w_.variance, p, width_, by_squared_.data, by_squared_.stride);
    for (Index r = 0; r < rows; ++r) {
      for (Index k = 0; k < p; ++k) by_x[r * p + k] += 2 * in_.x(row + r, k) * by_squared_[r][k];
    }
  }

  void end() override {
    const Index p = in_.inputs;
    for (Index j = 0, unit = unit_; j < count_; ++j, ++unit) {
      for (Index k = 0; by_.weights.first && k < p; ++k)
        by_.weights.first[unit * p + k] = by_w_.mean[k][j];
      for (Index k = 0; by_.weights.second && k < p; ++k) {
        by_.weights.second[unit * p + k] = 2 * in_.weights.std(unit, k) * by_w_.variance[k][j];
      }
      if (by_.biases.first) by_.biases.first[unit] = by_w_.mean[p][j];
      if (by_.biases.second)
        by_.biases.second[unit] = 2 * in_.bias_std(unit, 0) * by_w_.variance[p][j];
    }
  }
};

}  // namespace

template <class T>
void Kernels<T>::network_moments(const FirstLayer<T>& in, const Weights<T>& weights, bool diagonal,
                                 Pair<T> out) const {
  const Inputs<T> x(in);
  const auto source = [&](Index, TileShape shape) {
    return std::make_unique<Computed<T>>(in, x, FirstLayerGradient<T>{}, shape);
  };
  contract<T>(Grid(in.rows, in.weights.outputs, weights.outputs, threads, true), source,
              in.activation, weights, diagonal, out);
}

template <class T>
void Kernels<T>::network_moments_backward(const FirstLayer<T>& in, const Weights<T>& weights,
                                          const OutputGradient<T>& by_out,
                                          const FirstLayerGradient<T>& by_first,
                                          Pair<T> by_weights) const {
  const Inputs<T> x(in);
  const Grid grid(in.rows, in.weights.outputs, weights.outputs, threads, false);
  if (by_first.x) std::fill_n(by_first.x, in.rows * in.inputs, T(0));
  Partials<T> by_x(by_first.x, in.rows * in.inputs, grid.unit_parts);
  Partials<T> by_layer[] = {{by_first.weights.first, grid.units * in.inputs, grid.row_parts},
                            {by_first.weights.second, grid.units * in.inputs, grid.row_parts},
                            {by_first.biases.first, grid.units, grid.row_parts},
                            {by_first.biases.second, grid.units, grid.row_parts}};
  const auto source = [&](Index task, TileShape shape) {
    const Index part = grid.row_part(task);
    const FirstLayerGradient<T> by{by_x[grid.unit_part(task)],
                                   {by_layer[0][part], by_layer[1][part]},
                                   {by_layer[2][part], by_layer[3][part]}};
    return std::make_unique<Computed<T>>(in, x, by, shape);
  };
  contract_backward<T>(grid, source, in.activation, weights, by_out, by_weights);
  by_x.reduce();
  for (Partials<T>& partials : by_layer) partials.reduce();
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
