// The gradients of the contraction, which recompute the moments. See cpu/contraction.h for who
// owns what.
#include "cpu/contraction.h"
#include "cpu/products.h"

namespace wg::cpu {
namespace {

// M and Q are linear in the rows of a tile's table: the weights' means, their variances, and the
// pairs if they are tabled. This gives each row of the batch the gradients of those sums.
template <class T>
std::vector<T> gradients_of_terms(const OutputGradient<T>& grad_out, Pairs pairs, Range rows,
                                  Index noises, Index terms) {
  const Index q = pairs.outputs;
  const T on_diagonal = pairs.diagonal ? 1 : 0.5;  // that of G + G^T is twice G's
  std::vector<T> packed((rows.end - rows.begin) * terms);
  for (Index row = rows.begin; row < rows.end; ++row) {
    T* to = packed.data() + (row - rows.begin) * terms;
    for (Index i = 0; i < q; ++i) {
      to[i] = grad_out.M[row * q + i];
      to[q + std::min(i, noises - 1)] += on_diagonal * grad_out.Q[pairs.at(row, i, i)];
    }
    if (!pairs.tabled) continue;
    pairs.each([&](Index number, Index i, Index k) {
      to[q + noises + number] = (i == k ? on_diagonal : 1) * grad_out.Q[pairs.at(row, i, k)];
    });
  }
  return packed;
}

// With h = row i of (G + G^T) a: Var[phi] gains the gradient a_i h / 2, and a_i gains Var[phi] h.
template <class T>
struct ThroughCovariance {
  const T* weight;
  T* grad_weight;
  Block<T> variance, grad_variance;

  template <int Rows>
  WG_INLINE void operator()(Index row, Index j, const Wide<T> (&h)[Rows]) const {
    WG_UNROLL
    for (int half = 0; half < 2; ++half) {  // one register at a time, so that none spills
      using V = Vec<T>;
      const Index at = j + half * V::size;
      const V a = V(0.5) * V::load(weight + at);
      V grad_a = V::load(grad_weight + at);
      WG_EACH(Rows) {
        V x;
        x.part[0] = h[k].part[half];
        grad_a = grad_a + x * V::load(variance[row + k] + at);
        T* to = grad_variance[row + k] + at;
        (x * a + V::load(to)).store(to);
      }
      grad_a.store(grad_weight + at);
    }
  }
};

// Two outputs have so few terms that a stretch of the whole table stays in registers.
constexpr int kTwoTerms = 7;
constexpr MomentRow kMomentOf[kTwoTerms] = {kMean,     kMean,     kSecond,  kSecond,
                                            kVariance, kVariance, kVariance};

template <class T>
void grad_moments_of_two(const T* grad_terms, Index rows, const Block<T> table, Index width,
                         const MomentTile<T>& tile) {
  using V = Vec<T>;
  const Block<T> to[] = {tile[kMean], tile[kVariance], tile[kSecond]};
  for (Index r = 0; r < rows; ++r) {
    V g[kTwoTerms];
    WG_EACH(kTwoTerms) g[k] = V(grad_terms[r * kTwoTerms + k]);
    for (Index j = 0; j < width; j += V::size) {
      V grad[kMomentRows] = {V(0), V(0), V(0)};
      WG_EACH(kTwoTerms) grad[kMomentOf[k]] = grad[kMomentOf[k]] + g[k] * V::load(table[k] + j);
      WG_EACH(kMomentRows) grad[k].store(to[k][r] + j);
    }
  }
}

template <class T>
void grad_table_of_two(const T* grad_terms, Index rows, const MomentTile<T>& tile, Index width,
                       const Block<T> grad_table) {
  using V = Vec<T>;
  const Block<T> from[] = {tile[kMean], tile[kVariance], tile[kSecond]};
  for (Index j = 0; j < width; j += V::size) {
    V grad[kTwoTerms];
    WG_EACH(kTwoTerms) grad[k] = V::load(grad_table[k] + j);
    for (Index r = 0; r < rows; ++r) {
      WG_EACH(kTwoTerms)
      grad[k] = grad[k] + V(grad_terms[r * kTwoTerms + k]) * V::load(from[kMomentOf[k]][r] + j);
    }
    WG_EACH(kTwoTerms) grad[k].store(grad_table[k] + j);
  }
}

template <class T>
class BackwardTask {
  const Weights<T>& weights_;
  const OutputGradient<T>& grad_out_;
  const Pair<T> grad_weights_;
  const Activation activation_;
  const TileShape shape_;
  const Range rows_;
  const Index q_ = weights_.outputs;
  const Pairs pairs_{q_, grad_out_.diagonal, rows_};
  const bool two_outputs_ = q_ == 2 && !pairs_.diagonal;
  const Index noises_ = grad_weights_.second || two_outputs_ ? q_ : noise_rows(weights_);
  const Index tabled_ = pairs_.tabled ? pairs_.size() : 0;
  const Index first_pair_ = q_ + noises_, terms_ = first_pair_ + tabled_;
  Tile<T> table_{terms_, shape_.span}, grad_table_{terms_, shape_.span};
  MomentTile<T> tile_{activation_, shape_},
      moments_{activation_, {tabled_ ? 0 : shape_.rows, shape_.span}};

  static Block<T> from(Block<T> block, Index row) { return {block[row], block.stride}; }

  void load_table(Index unit, Index count) {
    const Index width = padded<T>(count);
    gather(weights_.mean, 0, q_, unit, count, table_);
    gather(weights_.std, 0, noises_, unit, count, from(table_, q_));
    for (Index i = q_; i < first_pair_; ++i) multiply(table_[i], table_[i], width, table_[i]);
    if (tabled_) pairs_.tabulate<T>(table_, width, from(table_, first_pair_));
    grad_table_.clear(terms_);
  }

  // Calls f(moment, gradients of its terms, first term, terms, whether the table's gradient is
  // wanted).
  template <class F>
  void each_moment(const T* grad_terms, F f) const {
    const auto one = [&](MomentRow moment, Index first, Index count, bool wanted) {
      f(moment, View<T>{grad_terms + first, terms_, 1}, first, count, wanted);
    };
    one(kMean, 0, q_, grad_weights_.first);
    one(kSecond, q_, noises_, grad_weights_.second);
    one(kVariance, first_pair_, tabled_, grad_weights_.first);
  }

  // Fills the tile with the moments' gradients.
  void find_grad_moments(const T* grad_terms, const Preactivations<T>& in, Index row, Index n,
                         Index width) {
    if (two_outputs_) return grad_moments_of_two<T>(grad_terms, n, table_, width, tile_);
    each_moment(grad_terms,
                [&](MomentRow moment, const View<T>& g, Index first, Index count, bool) {
                  set_product<T>(g, n, count, from(table_, first), width, tile_[moment]);
                });
    if (tabled_) return;
    moments_.fill(in, n, width);
    for (Index i = 0; i < q_; ++i) {
      combine(
          View<T>{grad_out_.Q + pairs_.at(row, i, 0), q_ * q_, 1}, n, q_, Block<const T>(table_),
          width,
          ThroughCovariance<T>{table_[i], grad_table_[i], moments_[kVariance], tile_[kVariance]});
    }
  }

  // Once the tile holds the moments.
  void add_grad_table(const T* grad_terms, Index n, Index width) {
    if (two_outputs_) return grad_table_of_two<T>(grad_terms, n, tile_, width, grad_table_);
    each_moment(
        grad_terms, [&](MomentRow moment, const View<T>& g, Index first, Index count, bool wanted) {
          if (wanted)
            add_transposed_product<T>(g, count, n, tile_[moment], width, from(grad_table_, first));
        });
  }

  void store_weight_gradients(Index unit, Index count, Index units) {
    const Index width = padded<T>(count);
    if (grad_weights_.first && tabled_) {
      pairs_.each([&](Index number, Index i, Index k) {
        multiply_add(grad_table_[first_pair_ + number], table_[k], width, grad_table_[i]);
        multiply_add(grad_table_[first_pair_ + number], table_[i], width, grad_table_[k]);
      });
    }
    if (grad_weights_.second) gather(weights_.std, 0, q_, unit, count, table_);
    for (Index i = 0; i < q_; ++i) {
      if (grad_weights_.first)
        std::copy_n(grad_table_[i], count, grad_weights_.first + i * units + unit);
      if (!grad_weights_.second) continue;
      T* grad_std = grad_table_[q_ + i];
      multiply(grad_std, table_[i], width, grad_std, T(2));
      std::copy_n(grad_std, count, grad_weights_.second + i * units + unit);
    }
  }

 public:
  BackwardTask(const Weights<T>& weights, const OutputGradient<T>& grad_out, Pair<T> grad_weights,
               Activation activation, TileShape shape, Range rows)
      : weights_(weights),
        grad_out_(grad_out),
        grad_weights_(grad_weights),
        activation_(activation),
        shape_(shape),
        rows_(rows) {}

  void run(Source<T>& source, const Grid& grid, Index task) {
    const Range rows = rows_, units = grid.units_of(task);
    const std::vector<T> grad_terms = gradients_of_terms(grad_out_, pairs_, rows, noises_, terms_);
    for (Index unit = units.begin; unit < units.end; unit += shape_.span) {
      const Index count = std::min(shape_.span, units.end - unit), width = padded<T>(count);
      load_table(unit, count);
      source.begin(unit, count);
      for (Index row = rows.begin; row < rows.end; row += shape_.rows) {
        const Index n = std::min(shape_.rows, rows.end - row);
        const T* g = grad_terms.data() + (row - rows.begin) * terms_;
        const Preactivations<T> in = source.rows(row, n);
        const auto [grad_mu, grad_v] = source.destination(row);
        find_grad_moments(g, in, row, n, width);
        tile_.pull_back(in, n, width, grad_mu, grad_v);
        add_grad_table(g, n, width);
        source.take(row, n, grad_mu, grad_v);
      }
      source.end();
      store_weight_gradients(unit, count, grid.units);
    }
  }
};

}  // namespace

template <class T>
void contract_backward(const Grid& grid, const MakeSource<T>& source_of, Activation activation,
                       const Weights<T>& weights, const OutputGradient<T>& grad_out,
                       Pair<T> grad_weights, Index span_bytes) {
  // The table's gradient is loaded and stored once a tile, so a long table wants more rows.
  const bool long_table =
      weights.outputs > 4 && Pairs(weights.outputs, grad_out.diagonal, grid.rows_of(0)).tabled;
  const TileShape shape{long_table ? 24 : 12, grid.span<T>(span_bytes)};
  Partials<T> grad_mean(grad_weights.first, weights.outputs * grid.units, grid.row_parts);
  Partials<T> grad_std(grad_weights.second, weights.outputs * grid.units, grid.row_parts);
  parallel(grid.tasks(), [&](Index task) {
    const Index part = grid.row_part(task);
    BackwardTask<T>(weights, grad_out, {grad_mean[part], grad_std[part]}, activation, shape,
                    grid.rows_of(task))
        .run(*source_of(task, shape), grid, task);
  });
  grad_mean.reduce();
  grad_std.reduce();
}

template void contract_backward(const Grid&, const MakeSource<float>&, Activation,
                                const Weights<float>&, const OutputGradient<float>&, Pair<float>,
                                Index);
template void contract_backward(const Grid&, const MakeSource<double>&, Activation,
                                const Weights<double>&, const OutputGradient<double>&, Pair<double>,
                                Index);

}  // namespace wg::cpu
