// The contraction of cpu/contraction.h, on mu and v read from memory.
#include "cpu/contraction.h"

namespace wg::cpu {
namespace {

template <class T>
class Stored final : public Source<T> {
  const Hidden<T>& in_;
  Pair<T> grad_;
  Tile<T> mu_, v_;
  Index unit_ = 0, count_ = 0;

  // Rows a little further on, if they can be fetched ahead. Many rows ahead would be too many: a
  // power of two apart, they share their cache sets.
  Block<const T> next(const View<T>& view, Index row, Index rows, Block<const T> otherwise) const {
    constexpr Index kAhead = 2;
    if (view.column_stride != 1 || row + rows + kAhead > in_.rows) return otherwise;
    return {&view(row + kAhead, unit_), view.row_stride};
  }
  bool in_place(const T* out) const { return out && count_ == padded<T>(count_); }

 public:
  Stored(const Hidden<T>& in, Pair<T> grad, TileShape shape)
      : in_(in), grad_(grad), mu_(shape.rows, shape.span), v_(shape.rows, shape.span) {}
  void begin(Index unit, Index count) override { unit_ = unit, count_ = count; }
  Preactivations<T> rows(Index row, Index rows) override {
    const Block<const T> mu = window<T>(in_.mean, row, rows, unit_, count_, mu_);
    const Block<const T> v = window<T>(in_.var, row, rows, unit_, count_, v_);
    return {mu, v, next(in_.mean, row, rows, mu), next(in_.var, row, rows, v)};
  }
  std::array<Block<T>, 2> destination(Index row) override {
    const Index at = row * in_.units + unit_;
    return {in_place(grad_.first) ? Block<T>{grad_.first + at, in_.units} : mu_,
            in_place(grad_.second) ? Block<T>{grad_.second + at, in_.units} : v_};
  }
  void take(Index row, Index rows, Block<T> grad_mu, Block<T> grad_v) override {
    for (Index r = 0; r < rows; ++r) {
      const Index at = (row + r) * in_.units + unit_;
      if (grad_.first && !in_place(grad_.first)) std::copy_n(grad_mu[r], count_, grad_.first + at);
      if (grad_.second && !in_place(grad_.second))
        std::copy_n(grad_v[r], count_, grad_.second + at);
    }
  }
};

}  // namespace

template <class T>
void Kernels<T>::output_moments(const Hidden<T>& in, const Weights<T>& weights, bool diagonal,
                                Pair<T> out) const {
  const auto source = [&](Index, TileShape shape) {
    return std::make_unique<Stored<T>>(in, Pair<T>{}, shape);
  };
  contract<T>(Grid(in.rows, in.units, weights.outputs, threads, true), source, in.activation,
              weights, diagonal, out);
}

template <class T>
void Kernels<T>::output_moments_backward(const Hidden<T>& in, const Weights<T>& weights,
                                         const OutputGradient<T>& grad_out, Pair<T> grad_hidden,
                                         Pair<T> grad_weights) const {
  const auto source = [&](Index, TileShape shape) {
    return std::make_unique<Stored<T>>(in, grad_hidden, shape);
  };
  // A short table leaves room in the cache for longer runs of each row, which memory serves faster.
  const Index span_bytes = weights.outputs <= 4 ? 2048 : 1024;
  contract_backward<T>(Grid(in.rows, in.units, weights.outputs, threads, false), source,
                       in.activation, weights, grad_out, grad_weights, span_bytes);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
