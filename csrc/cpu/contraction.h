// From the hidden units' moments to M and Q, and back: the body of output_moments and
// network_moments.
//
// A task owns a range of rows and a range of units. It takes one tile of units at a time, loads
// that tile's weights, and sweeps its rows a few at a time, so the moments never leave the cache.
#pragma once

#include <array>
#include <functional>

#include "cpu/activation_rows.h"

namespace wg::cpu {

// The rows and units that a task works on at once.
struct TileShape {
  Index rows, span;
};

template <class T>
struct Preactivations {
  Block<const T> mu, v, next_mu, next_v;  // the last two are only prefetched
};

// Gives a task each tile's mu and v, and takes their gradients.
template <class T>
struct Source {
  virtual ~Source() = default;
  virtual void begin(Index unit, Index count) = 0;
  virtual Preactivations<T> rows(Index row, Index rows) = 0;
  // Where the gradients of these rows should be written, which may be over mu and v.
  virtual std::array<Block<T>, 2> destination(Index row) = 0;
  virtual void take(Index row, Index rows, Block<T> grad_mu, Block<T> grad_v) = 0;
  virtual void end() {}
};

template <class T>
using MakeSource = std::function<std::unique_ptr<Source<T>>(Index task, TileShape)>;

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
  // The units in a tile: so many bytes of them, or all.
  template <class T>
  Index span(Index bytes) const {
    return std::min<Index>(bytes / sizeof(T), padded<T>(std::max<Index>(units, 1)));
  }
  Index tasks() const { return row_parts * unit_parts; }
  Index row_part(Index task) const { return task / unit_parts; }
  Index unit_part(Index task) const { return task % unit_parts; }
  Range rows_of(Index task) const { return share(rows, row_parts, row_part(task), 4); }
  Range units_of(Index task) const { return share(units, unit_parts, unit_part(task), 32); }
};

template <class T>
void contract(const Grid& grid, const MakeSource<T>& source_of, Activation activation,
              const Weights<T>& weights, bool diagonal, Pair<T> out);

template <class T>
void contract_backward(const Grid& grid, const MakeSource<T>& source_of, Activation activation,
                       const Weights<T>& weights, const OutputGradient<T>& grad_out,
                       Pair<T> grad_weights, Index span_bytes = 1024);

// The moments of a few rows, or their gradients: one block per moment.
template <class T>
class MomentTile {
  Tile<T> tile_;
  Index rows_;
  ActivationRows<T> phi_;
  Parameters<T> parameters_;

  Block<T> of_row(Index row) const { return {tile_[row], tile_.stride * rows_}; }

 public:
  MomentTile(Activation activation, TileShape shape)
      : tile_(kMomentRows * shape.rows, shape.span),
        rows_(shape.rows),
        phi_(activation_rows<T>(activation.kind)),
        parameters_(activation.parameters.as<T>()) {}
  Block<T> operator[](MomentRow moment) const { return {tile_[moment * rows_], tile_.stride}; }
  void fill(const Preactivations<T>& in, Index rows, Index count) const {
    for (Index r = 0; r < rows; ++r)
      phi_.moments(in.mu[r], in.v[r], count, parameters_, of_row(r), {in.next_mu[r], in.next_v[r]});
  }
  // Turns the gradients that it holds into those of mu and v, and then holds the moments.
  void pull_back(const Preactivations<T>& in, Index rows, Index count, Block<T> grad_mu,
                 Block<T> grad_v) const {
    for (Index r = 0; r < rows; ++r) {
      const Index next = std::min(r + 1, rows - 1);
      phi_.pull_back(in.mu[r], in.v[r], count, parameters_, of_row(r), {grad_mu[r], grad_v[r]},
                     {in.next_mu[r], in.next_v[r], grad_mu[next], grad_v[next]});
    }
  }
};

// The entries (i, k), k <= i, of Q that are wanted. Entry (i, k) is Var[phi] times the row
// a_i * a_k. Those rows are tabled if the table stays in the cache and enough rows share its cost.
struct Pairs {
  Index outputs;
  bool diagonal, tabled;

  Pairs(Index outputs, bool diagonal, Range rows)
      : outputs(outputs),
        diagonal(diagonal),
        tabled(diagonal || outputs == 2 ||
               (outputs <= 12 && rows.end - rows.begin >= 2 * outputs)) {}
  Index size() const { return diagonal ? outputs : outputs * (outputs + 1) / 2; }
  // Calls f(number, i, k) for each.
  template <class F>
  void each(F f) const {
    for (Index i = 0, number = 0; i < outputs; ++i) {
      for (Index k = diagonal ? i : 0; k <= i; ++k) f(number++, i, k);
    }
  }
  template <class T>
  void tabulate(Block<T> a, Index width, Block<T> table) const {
    each([&](Index number, Index i, Index k) { multiply(a[i], a[k], width, table[number]); });
  }
  // Where entry (i, k) of a row's Q is stored.
  Index at(Index row, Index i, Index k) const {
    return diagonal ? row * outputs + i : (row * outputs + i) * outputs + k;
  }
};

}  // namespace wg::cpu
