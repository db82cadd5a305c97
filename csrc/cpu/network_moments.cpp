// The contraction of cpu/contraction.h, on mu and v made tile by tile from x, so that nothing of
// size rows x units exists. With few inputs, the vectors run along the units, and a bias is one
// more input, always 1. With many, see cpu/many_inputs.h.
#include "cpu/contraction.h"
#include "cpu/many_inputs.h"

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
class FewInputs final : public Source<T> {
  const FirstLayer<T>& in_;
  const Inputs<T>& x_;
  FirstLayerGradient<T> grad_;
  WeightTile<T> w_, grad_w_;  // [inputs, units]
  Tile<T> mu_, v_, grad_squared_;
  Index unit_ = 0, count_ = 0, width_ = 0;

  bool wants_means() const { return grad_.weights.first || grad_.biases.first; }
  bool wants_stds() const { return grad_.weights.second || grad_.biases.second; }

 public:
  FewInputs(const FirstLayer<T>& in, const Inputs<T>& x, FirstLayerGradient<T> grad,
            TileShape shape)
      : in_(in),
        x_(x),
        grad_(grad),
        w_(x.depth, shape.span),
        grad_w_(x.depth, shape.span),
        mu_(shape.rows, shape.span),
        v_(shape.rows, shape.span),
        grad_squared_(shape.rows, in.inputs) {}

  void begin(Index unit, Index count) override {
    unit_ = unit, count_ = count, width_ = padded<T>(count);
    w_.load(transposed(in_.weights.mean), transposed(in_.weights.std), in_.inputs, unit, count);
    if (x_.depth > in_.inputs)
      w_.load(transposed(in_.bias_mean), transposed(in_.bias_std), 1, unit, count, in_.inputs);
    if (wants_means()) grad_w_.mean.clear(x_.depth);
    if (wants_stds()) grad_w_.variance.clear(x_.depth);
  }

  Preactivations<T> rows(Index row, Index rows) override {
    set_product<T>(x_.from(x_.plain, row), rows, x_.depth, w_.mean, width_, mu_);
    set_product<T>(x_.from(x_.squared, row), rows, x_.depth, w_.variance, width_, v_);
    return {mu_, v_, mu_, v_};
  }

  std::array<Block<T>, 2> destination(Index) override { return {mu_, v_}; }

  void take(Index row, Index rows, Block<T> grad_mu, Block<T> grad_v) override {
    if (wants_means())
      add_transposed_product<T>(x_.from(x_.plain, row), x_.depth, rows, grad_mu, width_,
                                grad_w_.mean);
    if (wants_stds())
      add_transposed_product<T>(x_.from(x_.squared, row), x_.depth, rows, grad_v, width_,
                                grad_w_.variance);
    if (!grad_.x) return;
    const Index p = in_.inputs;
    T* grad_x = grad_.x + row * p;
    grad_squared_.clear(rows);
    add_dots<T>(grad_mu, rows, w_.mean, p, width_, grad_x, p);
    add_dots<T>(grad_v, rows, w_.variance, p, width_, grad_squared_.data, grad_squared_.stride);
    for (Index r = 0; r < rows; ++r) {
      for (Index k = 0; k < p; ++k)
        grad_x[r * p + k] += 2 * in_.x(row + r, k) * grad_squared_[r][k];
    }
  }

  void end() override {
    const Index p = in_.inputs;
    for (Index j = 0, unit = unit_; j < count_; ++j, ++unit) {
      for (Index k = 0; grad_.weights.first && k < p; ++k)
        grad_.weights.first[unit * p + k] = grad_w_.mean[k][j];
      for (Index k = 0; grad_.weights.second && k < p; ++k) {
        grad_.weights.second[unit * p + k] = 2 * in_.weights.std(unit, k) * grad_w_.variance[k][j];
      }
      if (grad_.biases.first) grad_.biases.first[unit] = grad_w_.mean[p][j];
      if (grad_.biases.second)
        grad_.biases.second[unit] = 2 * in_.bias_std(unit, 0) * grad_w_.variance[p][j];
    }
  }
};

constexpr Index kFewInputs = 64;

// Makes each task's source, for the gradients that `grad_of(task)` asks for.
template <class T, class F>
MakeSource<T> sources(const FirstLayer<T>& in, F grad_of) {
  if (in.inputs > kFewInputs) {
    return [&in, grad_of](Index task, TileShape shape) {
      return std::make_unique<ManyInputs<T>>(in, grad_of(task), shape);
    };
  }
  return [&in, grad_of, x = Inputs<T>(in)](Index task, TileShape shape) {
    return std::make_unique<FewInputs<T>>(in, x, grad_of(task), shape);
  };
}

}  // namespace

template <class T>
void Kernels<T>::network_moments(const FirstLayer<T>& in, const Weights<T>& weights, bool diagonal,
                                 Pair<T> out) const {
  const auto source = sources(in, [](Index) { return FirstLayerGradient<T>{}; });
  contract<T>(Grid(in.rows, in.weights.outputs, weights.outputs, threads, true), source,
              in.activation, weights, diagonal, out);
}

template <class T>
void Kernels<T>::network_moments_backward(const FirstLayer<T>& in, const Weights<T>& weights,
                                          const OutputGradient<T>& grad_out,
                                          const FirstLayerGradient<T>& grad_first,
                                          Pair<T> grad_weights) const {
  const Grid grid(in.rows, in.weights.outputs, weights.outputs, threads, false);
  if (grad_first.x) std::fill_n(grad_first.x, in.rows * in.inputs, T(0));
  Partials<T> grad_x(grad_first.x, in.rows * in.inputs, grid.unit_parts);
  Partials<T> grad_layer[] = {{grad_first.weights.first, grid.units * in.inputs, grid.row_parts},
                              {grad_first.weights.second, grid.units * in.inputs, grid.row_parts},
                              {grad_first.biases.first, grid.units, grid.row_parts},
                              {grad_first.biases.second, grid.units, grid.row_parts}};
  const auto source = sources(in, [&](Index task) {
    const Index part = grid.row_part(task);
    return FirstLayerGradient<T>{grad_x[grid.unit_part(task)],
                                 {grad_layer[0][part], grad_layer[1][part]},
                                 {grad_layer[2][part], grad_layer[3][part]}};
  });
  contract_backward<T>(grid, source, in.activation, weights, grad_out, grad_weights);
  grad_x.reduce();
  for (Partials<T>& partials : grad_layer) partials.reduce();
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
