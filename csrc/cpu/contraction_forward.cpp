// M and Q as dot products along the units. See cpu/contraction.h for who owns what.
#include "cpu/contraction.h"
#include "cpu/products.h"

namespace wg::cpu {
namespace {

template <class T>
void contract_task(Source<T>& source, TileShape shape, Activation activation,
                   const Weights<T>& weights, Pairs pairs, Range rows, Range units, T* M, T* Q) {
  const Index q = weights.outputs, noises = noise_rows(weights), terms = q + noises + pairs.size();
  const bool tabled = pairs.tabled;
  WeightTile<T> w(q, shape.span);
  Tile<T> table(tabled ? pairs.size() : 0, shape.span);
  MomentTile<T> moments(activation, shape);
  // For each group of rows: M, the weights' own noise, then the pairs, the group's rows adjacent.
  std::vector<T> sums(round_up(rows.end - rows.begin, kDotRows) * terms);
  for (Index unit = units.begin; unit < units.end; unit += shape.span) {
    const Index count = std::min(shape.span, units.end - unit), width = padded<T>(count);
    w.load(weights.mean, weights.std, q, unit, count);
    if (tabled) pairs.tabulate<T>(w.mean, width, table);
    source.begin(unit, count);
    for (Index row = rows.begin; row < rows.end; row += kDotRows) {
      const Index n = std::min<Index>(kDotRows, rows.end - row);
      moments.fill(source.rows(row, n), n, width);
      T* to = sums.data() + (row - rows.begin) * terms;
      const auto add = [&](Block<T> left, Block<T> right, Index columns) {
        add_dots<T>(left, n, right, columns, width, to, 1, kDotRows);
        to += columns * kDotRows;
      };
      add(moments[kMean], w.mean, q);
      add(moments[kSecond], w.variance, noises);
      if (tabled) add(moments[kVariance], table, pairs.size());
      const Block<T> scaled = moments[kSecond];  // free by now, and in the cache
      for (Index i = 0; !tabled && i < q; ++i) {
        for (Index r = 0; r < n; ++r) multiply(moments[kVariance][r], w.mean[i], width, scaled[r]);
        add(scaled, w.mean, i + 1);
      }
    }
  }
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index within = (row - rows.begin) % kDotRows;
    const T* from = sums.data() + (row - rows.begin - within) * terms + within;
    for (Index i = 0; i < q; ++i) M[row * q + i] = from[i * kDotRows];
    pairs.each([&](Index number, Index i, Index k) {
      const T noise = i == k ? from[(q + std::min(i, noises - 1)) * kDotRows] : T(0);
      Q[pairs.at(row, i, k)] = Q[pairs.at(row, k, i)] =
          from[(q + noises + number) * kDotRows] + noise;
    });
  }
}

}  // namespace

template <class T>
void contract(const Grid& grid, const MakeSource<T>& source_of, Activation activation,
              const Weights<T>& weights, bool diagonal, Pair<T> out) {
  const Index q = weights.outputs;
  const TileShape shape{kDotRows, grid.span<T>(2048)};
  Partials<T> M(out.first, grid.rows * q, grid.unit_parts);
  Partials<T> Q(out.second, grid.rows * (diagonal ? q : q * q), grid.unit_parts);
  parallel(grid.tasks(), [&](Index task) {
    const Index part = grid.unit_part(task);
    const Range rows = grid.rows_of(task);
    contract_task(*source_of(task, shape), shape, activation, weights, {q, diagonal, rows}, rows,
                  grid.units_of(task), M[part], Q[part]);
  });
  M.reduce();
  Q.reduce();
}

template void contract(const Grid&, const MakeSource<float>&, Activation, const Weights<float>&,
                       bool, Pair<float>);
template void contract(const Grid&, const MakeSource<double>&, Activation, const Weights<double>&,
                       bool, Pair<double>);

}  // namespace wg::cpu
