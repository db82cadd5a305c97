// From the hidden units' moments to M and Q, and back: the body of output_moments and
// network_moments.
//
// A task owns a range of rows and a range of units. It takes one tile of units at a time, loads
// that tile's weights, and sweeps its rows a few at a time, so the moments never leave the cache.
// Row i of Q is (Var[phi] * a_i) a^T, which needs no table of pairs at any number of outputs.
//
// A Source gives the tile's mu and v, and takes their gradients:
//   begin(unit, count), end()         around each tile
//   rows(row, rows)                   the Preactivations of a few rows
//   destination(row, spare, spare)    where their gradients should be written
//   take(row, rows, by_mu, by_v)      once they have been
#pragma once

#include <array>

#include "cpu/activation_rows.h"
#include "cpu/products.h"

namespace wg::cpu {

inline constexpr Index kForwardRows = kDotRows, kBackwardRows = 12;
template <class T>
inline constexpr Index kForwardSpan = 2048 / sizeof(T);
template <class T>
inline constexpr Index kBackwardSpan = 1024 / sizeof(T);

template <class T>
struct Preactivations {
  Block<const T> mu, v, next_mu, next_v;  // the last two are only prefetched
};

// Cutting the rows makes copies of the weights' gradients; cutting the units, of M and Q.
struct Grid {
  Index rows, units, row_parts, unit_parts;

  Grid(Index rows, Index units, Index outputs, Index threads, bool rows_first)
      : rows(rows), units(units) {
    threads = useful_threads(threads, rows * units * (1 + outputs * outputs / 64), 4096);
    const Index most_rows = useful_threads(threads, rows, 24),
                most_units = useful_threads(threads, units, 128);
    row_parts =
        rows_first && most_rows == threads ? threads : std::min(threads / most_units, most_rows);
    unit_parts = std::min(threads / row_parts, most_units);
  }
  Index tasks() const { return row_parts * unit_parts; }
  Index row_part(Index task) const { return task / unit_parts; }
  Index unit_part(Index task) const { return task % unit_parts; }
  Range rows_of(Index task) const { return share(rows, row_parts, row_part(task), kDotRows); }
  Range units_of(Index task) const { return share(units, unit_parts, unit_part(task), 32); }
};

// The moments of a few rows: one block per moment.
template <class T>
class MomentTile {
  Tile<T> tile_;
  Index rows_;

 public:
  MomentTile(Index moments, Index rows, Index span) : tile_(moments * rows, span), rows_(rows) {}
  Block<T> operator[](MomentRow moment) const { return {tile_[moment * rows_], tile_.stride}; }
  Block<T> of_row(Index row) const { return {tile_[row], tile_.stride * rows_}; }
  void fill(typename ActivationRows<T>::Evaluate evaluate, const Preactivations<T>& in, Index rows,
            Index count, T parameter) const {
    for (Index r = 0; r < rows; ++r) {
      evaluate(in.mu[r], in.v[r], count, parameter, of_row(r), {in.next_mu[r], in.next_v[r]});
    }
  }
};

template <class T, class Source>
void contract_task(Source& source, Activation activation, const Weights<T>& weights, bool diagonal,
                   Range rows, Range units, T* M, T* Q) {
  constexpr Index span = kForwardSpan<T>;
  const Index q = weights.outputs, q_size = diagonal ? q : q * q;
  const auto evaluate = activation_rows<T>(activation.kind).moments;
  WeightTile<T> w(q, span);
  MomentTile<T> moments(3, kForwardRows, span);
  std::fill(M + rows.begin * q, M + rows.end * q, T(0));
  std::fill(Q + rows.begin * q_size, Q + rows.end * q_size, T(0));
  Tile<T> mean_squared(diagonal ? q : 0, span);
  for (Index unit = units.begin; unit < units.end; unit += span) {
    const Index count = std::min(span, units.end - unit), width = padded<T>(count);
    w.load(weights.mean, weights.std, q, unit, count);
    for (Index i = 0; diagonal && i < q; ++i)
      multiply(w.mean[i], w.mean[i], width, mean_squared[i]);
    source.begin(unit, count);
    for (Index row = rows.begin; row < rows.end; row += kForwardRows) {
      const Index n = std::min(kForwardRows, rows.end - row);
      moments.fill(evaluate, source.rows(row, n), n, width, T(activation.parameter));
      T* cov = Q + row * q_size;
      add_dots<T>(moments[kMean], n, w.mean, q, width, M + row * q, q);
      add_dots<T>(moments[kSecond], n, w.variance, q, width, cov, q_size, diagonal ? 1 : q + 1);
      if (diagonal) {
        add_dots<T>(moments[kVariance], n, mean_squared, q, width, cov, q_size);
        continue;
      }
      const Block<T> scaled = moments[kSecond];  // free by now, and in the cache
      for (Index i = 0; i < q; ++i) {
        for (Index r = 0; r < n; ++r) multiply(moments[kVariance][r], w.mean[i], width, scaled[r]);
        add_dots<T>(scaled, n, w.mean, i + 1, width, cov + i * q, q_size);
      }
    }
  }
  for (Index row = rows.begin; !diagonal && row < rows.end; ++row) {
    T* cov = Q + row * q_size;
    for (Index i = 0; i < q; ++i) {
      for (Index k = 0; k < i; ++k) cov[k * q + i] = cov[i * q + k];
    }
  }
}

// source_of(task) makes a task's Source.
template <class T, class MakeSource>
void contract(const Grid& grid, MakeSource source_of, Activation activation,
              const Weights<T>& weights, bool diagonal, Pair<T> out) {
  const Index q = weights.outputs;
  Partials<T> M(out.first, grid.rows * q, grid.unit_parts);
  Partials<T> Q(out.second, grid.rows * (diagonal ? q : q * q), grid.unit_parts);
  parallel(grid.tasks(), [&](Index task) {
    auto source = source_of(task);
    const Index part = grid.unit_part(task);
    contract_task(source, activation, weights, diagonal, grid.rows_of(task), grid.units_of(task),
                  M[part], Q[part]);
  });
  M.reduce();
  Q.reduce();
}

// With h = row i of (G + G^T) a: Var[phi] gains the gradient a_i h / 2, and a_i gains Var[phi] h.
template <class T, bool First>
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
        (First ? x * a : x * a + V::load(to)).store(to);
      }
      by_a.store(by_weight + at);
    }
  }
};

template <class T, class Source>
void contract_backward_task(Source& source, Activation activation, const Weights<T>& weights,
                            const OutputGradient<T>& by_out, const Grid& grid, Index task,
                            Pair<T> by_weights) {
  constexpr Index span = kBackwardSpan<T>;
  const bool diagonal = by_out.diagonal;
  const Index q = weights.outputs, q_size = diagonal ? q : q * q;
  const Range rows = grid.rows_of(task), units = grid.units_of(task);
  const auto evaluate = activation_rows<T>(activation.kind).moments_and_derivatives;
  WeightTile<T> w(q, span), by_w(q, span);
  Tile<T> mean_squared(diagonal ? q : 0, span), by_mean_squared(diagonal ? q : 0, span);
  MomentTile<T> moments(kMomentRows, kBackwardRows, span), by(3, kBackwardRows, span);
  // The diagonal of G + G^T is twice G's.
  const T diagonal_share = diagonal ? 1 : 0.5;
  for (Index unit = units.begin; unit < units.end; unit += span) {
    const Index count = std::min(span, units.end - unit), width = padded<T>(count);
    w.load(weights.mean, weights.std, q, unit, count);
    for (Index i = 0; i < q; ++i) {
      if (diagonal) multiply(w.mean[i], w.mean[i], width, mean_squared[i]);
      for (Index j = 0; j < width; ++j) w.variance[i][j] *= diagonal_share;
    }
    by_w.mean.clear(q), by_w.variance.clear(q), by_mean_squared.clear(diagonal ? q : 0);
    source.begin(unit, count);
    for (Index row = rows.begin; row < rows.end; row += kBackwardRows) {
      const Index n = std::min(kBackwardRows, rows.end - row);
      moments.fill(evaluate, source.rows(row, n), n, width, T(activation.parameter));
      const View<T> by_M{by_out.M + row * q, q, 1};
      const View<T> by_diagonal{by_out.Q + row * q_size, q_size, diagonal ? 1 : q + 1};
      add_transposed_product<T>(by_M, q, n, moments[kMean], width, by_w.mean);
      if (by_weights.second)
        add_transposed_product<T>(by_diagonal, q, n, moments[kSecond], width, by_w.variance);
      if (diagonal) {
        add_transposed_product<T>(by_diagonal, q, n, moments[kVariance], width, by_mean_squared);
        set_product<T>(by_diagonal, n, q, mean_squared, width, by[kVariance]);
      }
      for (Index i = 0; !diagonal && i < q; ++i) {
        const View<T> g{by_out.Q + row * q_size + i * q, q_size, 1};
        const Block<const T> a = w.mean;
        if (i == 0)
          combine(
              g, n, q, a, width,
              ThroughCovariance<T, true>{a[i], by_w.mean[i], moments[kVariance], by[kVariance]});
        else
          combine(
              g, n, q, a, width,
              ThroughCovariance<T, false>{a[i], by_w.mean[i], moments[kVariance], by[kVariance]});
      }
      set_product<T>(by_M, n, q, w.mean, width, by[kMean]);
      set_product<T>(by_diagonal, n, q, w.variance, width, by[kSecond]);
      const auto [by_mu, by_v] = source.destination(row, by[kMean], by[kVariance]);
      for (Index r = 0; r < n; ++r) {
        pull_back_row<T>(moments.of_row(r), by[kMean][r], by[kVariance][r], by[kSecond][r], width,
                         by_mu[r], by_v[r]);
      }
      source.take(row, n, by_mu, by_v);
    }
    source.end();
    for (Index i = 0; i < q; ++i) {
      const Index at = i * grid.units + unit;
      for (Index j = 0; diagonal && j < count; ++j)
        by_w.mean[i][j] += 2 * w.mean[i][j] * by_mean_squared[i][j];
      if (by_weights.first) std::copy_n(by_w.mean[i], count, by_weights.first + at);
      for (Index j = 0; by_weights.second && j < count; ++j) {
        by_weights.second[at + j] =
            2 * diagonal_share * weights.std(i, unit + j) * by_w.variance[i][j];
      }
    }
  }
}

template <class T, class MakeSource>
void contract_backward(const Grid& grid, MakeSource source_of, Activation activation,
                       const Weights<T>& weights, const OutputGradient<T>& by_out,
                       Pair<T> by_weights) {
  Partials<T> by_mean(by_weights.first, weights.outputs * grid.units, grid.row_parts);
  Partials<T> by_std(by_weights.second, weights.outputs * grid.units, grid.row_parts);
  parallel(grid.tasks(), [&](Index task) {
    auto source = source_of(task);
    const Index part = grid.row_part(task);
    contract_backward_task<T>(source, activation, weights, by_out, grid, task,
                              {by_mean[part], by_std[part]});
  });
  by_mean.reduce();
  by_std.reduce();
}

}  // namespace wg::cpu
