// The gradients of the contraction, which recompute the moments. See cpu/contraction.h for who
// owns what.
#include "cpu/contraction.h"
#include "cpu/products.h"

namespace wg::cpu {
namespace {

// M and Q are linear in the rows of a tile's table: the weights' means, their variances, and the
// pairs if they are tabled. This gives each row of the batch the gradients of those sums.
template <class T>
std::vector<T> gradients_of_terms(const OutputGradient<T>& by_out, Pairs pairs, Range rows,
                                  Index noises, Index terms) {
  const Index q = pairs.outputs;
  const T on_diagonal = pairs.diagonal ? 1 : 0.5;  // that of G + G^T is twice G's
  std::vector<T> packed((rows.end - rows.begin) * terms);
  for (Index row = rows.begin; row < rows.end; ++row) {
    T* to = packed.data() + (row - rows.begin) * terms;
    for (Index i = 0; i < q; ++i) {
      to[i] = by_out.M[row * q + i];
      to[q + std::min(i, noises - 1)] += on_diagonal * by_out.Q[pairs.at(row, i, i)];
    }
    if (!pairs.tabled) continue;
    pairs.each([&](Index number, Index i, Index k) {
      to[q + noises + number] = (i == k ? on_diagonal : 1) * by_out.Q[pairs.at(row, i, k)];
    });
  }
  return packed;
}

// With h = row i of (G + G^T) a: Var[phi] gains the gradient a_i h / 2, and a_i gains Var[phi] h.
template <class T>
struct ThroughCovariance {
  const T* weight;
  T* by_weight;
  Block<T> variance, by_variance;

  template <int Rows>
  WG_INLINE void operator()(Index row, Index j, const Wide<T> (&h)[Rows]) const {
    WG_UNROLL
    for (int half = 0; half < 2; ++half) {  // one register at a time, so that none spills
      using V = Vec<T>;
      const Index at = j + half * V::size;
      const V a = V(0.5) * V::load(weight + at);
      V by_a = V::load(by_weight + at);
      WG_EACH(Rows) {
        V x;
        x.part[0] = h[k].part[half];
        by_a = by_a + x * V::load(variance[row + k] + at);
        T* to = by_variance[row + k] + at;
        (x * a + V::load(to)).store(to);
      }
      by_a.store(by_weight + at);
    }
  }
};

// Two outputs have so few terms that all their products and the chain rule fit in one loop.
template <class T>
void pull_back_two_outputs(const T* by_terms, Index rows, const MomentTile<T>& moments,
                           const Block<T> table, const Block<T> by_table, Index width,
                           const Block<T> by_mu, const Block<T> by_v) {
  using V = Vec<T>;
  constexpr int kTerms = 7;
  constexpr MomentRow moment_of[kTerms] = {kMean,     kMean,     kSecond,  kSecond,
                                           kVariance, kVariance, kVariance};
  const Block<T> first_row = moments.of_row(0);
  const Index step = moments[kMean].stride;
  for (Index j = 0; j < width; j += V::size) {
    V by_term[kTerms], term[kTerms];
    WG_EACH(kTerms) term[k] = V::load(table[k] + j), by_term[k] = V::load(by_table[k] + j);
    for (Index r = 0; r < rows; ++r) {
      const auto moment = [&](int which) { return V::load(first_row[which] + r * step + j); };
      V by[3] = {V(0), V(0), V(0)};
      WG_EACH(kTerms) {
        const V g(by_terms[r * kTerms + k]);
        by[moment_of[k]] = by[moment_of[k]] + g * term[k];
        by_term[k] = by_term[k] + g * moment(moment_of[k]);
      }
      const Moments<V> m{moment(kMean),       V(0),
                         moment(kMeanMu),     moment(kMeanV),
                         moment(kVarianceMu), moment(kVarianceV)};
      const InputGradient<V> by_input = pull_back(m, by[kMean], by[kVariance], by[kSecond]);
      by_input.mu.store(by_mu[r] + j);
      by_input.v.store(by_v[r] + j);
    }
    WG_EACH(kTerms) by_term[k].store(by_table[k] + j);
  }
}

template <class T>
class BackwardTask {
  const Weights<T>& weights_;
  const OutputGradient<T>& by_out_;
  const Pair<T> by_weights_;
  const TileShape shape_;
  const Range rows_;
  const Index q_ = weights_.outputs;
  const Pairs pairs_{q_, by_out_.diagonal, rows_};
  const bool two_outputs_ = q_ == 2 && !pairs_.diagonal;
  const Index noises_ = by_weights_.second || two_outputs_ ? q_ : noise_rows(weights_);
  const Index tabled_ = pairs_.tabled ? pairs_.size() : 0;
  const Index first_pair_ = q_ + noises_, terms_ = first_pair_ + tabled_;
  Tile<T> table_{terms_, shape_.span}, by_table_{terms_, shape_.span};
  MomentTile<T> moments_{kMomentRows, shape_}, by_{3, shape_};

  static Block<T> from(Block<T> block, Index row) { return {block[row], block.stride}; }

  void load_table(Index unit, Index count) {
    const Index width = padded<T>(count);
    gather(weights_.mean, 0, q_, unit, count, table_);
    gather(weights_.std, 0, noises_, unit, count, from(table_, q_));
    for (Index i = q_; i < first_pair_; ++i) multiply(table_[i], table_[i], width, table_[i]);
    if (tabled_) pairs_.tabulate<T>(table_, width, from(table_, first_pair_));
    by_table_.clear(terms_);
  }

  void pull_back_rows(const T* by_terms, Index row, Index n, Index width, Block<T> by_mu,
                      Block<T> by_v) {
    if (two_outputs_) {
      return pull_back_two_outputs<T>(by_terms, n, moments_, table_, by_table_, width, by_mu, by_v);
    }
    const auto through = [&](MomentRow moment, Index first, Index count, bool wanted) {
      const View<T> g{by_terms + first, terms_, 1};
      if (wanted)
        add_transposed_product<T>(g, count, n, moments_[moment], width, from(by_table_, first));
      set_product<T>(g, n, count, from(table_, first), width, by_[moment]);
    };
    through(kMean, 0, q_, by_weights_.first);
    through(kSecond, q_, noises_, by_weights_.second);
    through(kVariance, first_pair_, tabled_, by_weights_.first);
    for (Index i = 0; !tabled_ && i < q_; ++i) {
      combine(View<T>{by_out_.Q + pairs_.at(row, i, 0), q_ * q_, 1}, n, q_, Block<const T>(table_),
              width,
              ThroughCovariance<T>{table_[i], by_table_[i], moments_[kVariance], by_[kVariance]});
    }
    for (Index r = 0; r < n; ++r) {
      pull_back_row<T>(moments_.of_row(r), by_[kMean][r], by_[kVariance][r], by_[kSecond][r], width,
                       by_mu[r], by_v[r]);
    }
  }

  void store_weight_gradients(Index unit, Index count, Index units) {
    const Index width = padded<T>(count);
    if (by_weights_.first && tabled_) {
      pairs_.each([&](Index number, Index i, Index k) {
        multiply_add(by_table_[first_pair_ + number], table_[k], width, by_table_[i]);
        multiply_add(by_table_[first_pair_ + number], table_[i], width, by_table_[k]);
      });
    }
    if (by_weights_.second) gather(weights_.std, 0, q_, unit, count, table_);
    for (Index i = 0; i < q_; ++i) {
      if (by_weights_.first) std::copy_n(by_table_[i], count, by_weights_.first + i * units + unit);
      if (!by_weights_.second) continue;
      T* by_std = by_table_[q_ + i];
      multiply(by_std, table_[i], width, by_std, T(2));
      std::copy_n(by_std, count, by_weights_.second + i * units + unit);
    }
  }

 public:
  BackwardTask(const Weights<T>& weights, const OutputGradient<T>& by_out, Pair<T> by_weights,
               TileShape shape, Range rows)
      : weights_(weights), by_out_(by_out), by_weights_(by_weights), shape_(shape), rows_(rows) {}

  void run(Source<T>& source, Activation activation, const Grid& grid, Index task) {
    const Range rows = rows_, units = grid.units_of(task);
    const auto evaluate = activation_rows<T>(activation.kind).moments_and_derivatives;
    const std::vector<T> by_terms = gradients_of_terms(by_out_, pairs_, rows, noises_, terms_);
    for (Index unit = units.begin; unit < units.end; unit += shape_.span) {
      const Index count = std::min(shape_.span, units.end - unit), width = padded<T>(count);
      load_table(unit, count);
      source.begin(unit, count);
      for (Index row = rows.begin; row < rows.end; row += shape_.rows) {
        const Index n = std::min(shape_.rows, rows.end - row);
        const auto [by_mu, by_v] = source.destination(row, by_[kMean], by_[kVariance]);
        moments_.fill(evaluate, source.rows(row, n), n, width, T(activation.parameter),
                      {by_mu, by_v});
        pull_back_rows(by_terms.data() + (row - rows.begin) * terms_, row, n, width, by_mu, by_v);
        source.take(row, n, by_mu, by_v);
      }
      source.end();
      store_weight_gradients(unit, count, grid.units);
    }
  }
};

}  // namespace

template <class T>
void contract_backward(const Grid& grid, const MakeSource<T>& source_of, Activation activation,
                       const Weights<T>& weights, const OutputGradient<T>& by_out,
                       Pair<T> by_weights) {
  // The table's gradient is loaded and stored once a tile, so a long table wants more rows.
  const bool long_table =
      weights.outputs > 4 && Pairs(weights.outputs, by_out.diagonal, grid.rows_of(0)).tabled;
  const TileShape shape =
      long_table ? TileShape{24, 768 / sizeof(T)} : TileShape{12, 1024 / sizeof(T)};
  Partials<T> by_mean(by_weights.first, weights.outputs * grid.units, grid.row_parts);
  Partials<T> by_std(by_weights.second, weights.outputs * grid.units, grid.row_parts);
  parallel(grid.tasks(), [&](Index task) {
    const Index part = grid.row_part(task);
    BackwardTask<T>(weights, by_out, {by_mean[part], by_std[part]}, shape, grid.rows_of(task))
        .run(*source_of(task, shape), activation, grid, task);
  });
  by_mean.reduce();
  by_std.reduce();
}

template void contract_backward(const Grid&, const MakeSource<WG_REAL>&, Activation,
                                const Weights<WG_REAL>&, const OutputGradient<WG_REAL>&,
                                Pair<WG_REAL>);

}  // namespace wg::cpu
