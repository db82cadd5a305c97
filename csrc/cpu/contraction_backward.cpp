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

// Two outputs have so few terms that a stretch of the whole table stays in registers.
constexpr int kTwoTerms = 7;
constexpr MomentRow kMomentOf[kTwoTerms] = {kMean,     kMean,     kSecond,  kSecond,
                                            kVariance, kVariance, kVariance};

template <class T>
void by_moments_of_two(const T* by_terms, Index rows, const Block<T> table, Index width,
                       const MomentTile<T>& tile) {
  using V = Vec<T>;
  const Block<T> to[] = {tile[kMean], tile[kVariance], tile[kSecond]};
  for (Index r = 0; r < rows; ++r) {
    V g[kTwoTerms];
    WG_EACH(kTwoTerms) g[k] = V(by_terms[r * kTwoTerms + k]);
    for (Index j = 0; j < width; j += V::size) {
      V by[kMomentRows] = {V(0), V(0), V(0)};
      WG_EACH(kTwoTerms) by[kMomentOf[k]] = by[kMomentOf[k]] + g[k] * V::load(table[k] + j);
      WG_EACH(kMomentRows) by[k].store(to[k][r] + j);
    }
  }
}

template <class T>
void by_table_of_two(const T* by_terms, Index rows, const MomentTile<T>& tile, Index width,
                     const Block<T> by_table) {
  using V = Vec<T>;
  const Block<T> from[] = {tile[kMean], tile[kVariance], tile[kSecond]};
  for (Index j = 0; j < width; j += V::size) {
    V by[kTwoTerms];
    WG_EACH(kTwoTerms) by[k] = V::load(by_table[k] + j);
    for (Index r = 0; r < rows; ++r) {
      WG_EACH(kTwoTerms)
      by[k] = by[k] + V(by_terms[r * kTwoTerms + k]) * V::load(from[kMomentOf[k]][r] + j);
    }
    WG_EACH(kTwoTerms) by[k].store(by_table[k] + j);
  }
}

template <class T>
class BackwardTask {
  const Weights<T>& weights_;
  const OutputGradient<T>& by_out_;
  const Pair<T> by_weights_;
  const Activation activation_;
  const TileShape shape_;
  const Range rows_;
  const Index q_ = weights_.outputs;
  const Pairs pairs_{q_, by_out_.diagonal, rows_};
  const bool two_outputs_ = q_ == 2 && !pairs_.diagonal;
  const Index noises_ = by_weights_.second || two_outputs_ ? q_ : noise_rows(weights_);
  const Index tabled_ = pairs_.tabled ? pairs_.size() : 0;
  const Index first_pair_ = q_ + noises_, terms_ = first_pair_ + tabled_;
  Tile<T> table_{terms_, shape_.span}, by_table_{terms_, shape_.span};
  MomentTile<T> tile_{activation_, shape_},
      moments_{activation_, {tabled_ ? 0 : shape_.rows, shape_.span}};

  static Block<T> from(Block<T> block, Index row) { return {block[row], block.stride}; }

  void load_table(Index unit, Index count) {
    const Index width = padded<T>(count);
    gather(weights_.mean, 0, q_, unit, count, table_);
    gather(weights_.std, 0, noises_, unit, count, from(table_, q_));
    for (Index i = q_; i < first_pair_; ++i) multiply(table_[i], table_[i], width, table_[i]);
    if (tabled_) pairs_.tabulate<T>(table_, width, from(table_, first_pair_));
    by_table_.clear(terms_);
  }

  // Calls f(moment, gradients of its terms, first term, terms, whether the table's gradient is
  // wanted).
  template <class F>
  void each_moment(const T* by_terms, F f) const {
    const auto one = [&](MomentRow moment, Index first, Index count, bool wanted) {
      f(moment, View<T>{by_terms + first, terms_, 1}, first, count, wanted);
    };
    one(kMean, 0, q_, by_weights_.first);
    one(kSecond, q_, noises_, by_weights_.second);
    one(kVariance, first_pair_, tabled_, by_weights_.first);
  }

  // Fills the tile with the moments' gradients.
  void find_by_moments(const T* by_terms, const Preactivations<T>& in, Index row, Index n,
                       Index width) {
    if (two_outputs_) return by_moments_of_two<T>(by_terms, n, table_, width, tile_);
    each_moment(by_terms, [&](MomentRow moment, const View<T>& g, Index first, Index count, bool) {
      set_product<T>(g, n, count, from(table_, first), width, tile_[moment]);
    });
    if (tabled_) return;
    moments_.fill(in, n, width);
    for (Index i = 0; i < q_; ++i) {
      combine(View<T>{by_out_.Q + pairs_.at(row, i, 0), q_ * q_, 1}, n, q_, Block<const T>(table_),
              width,
              ThroughCovariance<T>{table_[i], by_table_[i], moments_[kVariance], tile_[kVariance]});
    }
  }

  // Once the tile holds the moments.
  void add_by_table(const T* by_terms, Index n, Index width) {
    if (two_outputs_) return by_table_of_two<T>(by_terms, n, tile_, width, by_table_);
    each_moment(
        by_terms, [&](MomentRow moment, const View<T>& g, Index first, Index count, bool wanted) {
          if (wanted)
            add_transposed_product<T>(g, count, n, tile_[moment], width, from(by_table_, first));
        });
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
               Activation activation, TileShape shape, Range rows)
      : weights_(weights),
        by_out_(by_out),
        by_weights_(by_weights),
        activation_(activation),
        shape_(shape),
        rows_(rows) {}

  void run(Source<T>& source, const Grid& grid, Index task) {
    const Range rows = rows_, units = grid.units_of(task);
    const std::vector<T> by_terms = gradients_of_terms(by_out_, pairs_, rows, noises_, terms_);
    for (Index unit = units.begin; unit < units.end; unit += shape_.span) {
      const Index count = std::min(shape_.span, units.end - unit), width = padded<T>(count);
      load_table(unit, count);
      source.begin(unit, count);
      for (Index row = rows.begin; row < rows.end; row += shape_.rows) {
        const Index n = std::min(shape_.rows, rows.end - row);
        const T* g = by_terms.data() + (row - rows.begin) * terms_;
        const Preactivations<T> in = source.rows(row, n);
        const auto [by_mu, by_v] = source.destination(row);
        find_by_moments(g, in, row, n, width);
        tile_.pull_back(in, n, width, by_mu, by_v);
        add_by_table(g, n, width);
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
                       Pair<T> by_weights, Index span_bytes) {
  // The table's gradient is loaded and stored once a tile, so a long table wants more rows.
  const bool long_table =
      weights.outputs > 4 && Pairs(weights.outputs, by_out.diagonal, grid.rows_of(0)).tabled;
  const TileShape shape{long_table ? 24 : 12, span_bytes / Index(sizeof(T))};
  Partials<T> by_mean(by_weights.first, weights.outputs * grid.units, grid.row_parts);
  Partials<T> by_std(by_weights.second, weights.outputs * grid.units, grid.row_parts);
  parallel(grid.tasks(), [&](Index task) {
    const Index part = grid.row_part(task);
    BackwardTask<T>(weights, by_out, {by_mean[part], by_std[part]}, activation, shape,
                    grid.rows_of(task))
        .run(*source_of(task, shape), grid, task);
  });
  by_mean.reduce();
  by_std.reduce();
}

template void contract_backward(const Grid&, const MakeSource<float>&, Activation,
                                const Weights<float>&, const OutputGradient<float>&, Pair<float>,
                                Index);
template void contract_backward(const Grid&, const MakeSource<double>&, Activation,
                                const Weights<double>&, const OutputGradient<double>&, Pair<double>,
                                Index);

}  // namespace wg::cpu
