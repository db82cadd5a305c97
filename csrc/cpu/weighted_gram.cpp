// G diag(r) G^T for each row of a batch, and G times the slopes, in one pass over G each way.
//
// A task owns a range of rows. It takes each row's G in tiles of the units, which stay in the
// cache.
#include "math/weighted_gram.h"

#include "cpu/products.h"

namespace wg::cpu {
namespace {

constexpr Index kSpan = 512, kGrain = 8192;

// One row's G, variances and slopes, for a tile of units. `work` has G's shape.
template <class T>
struct ResponseTile {
  Tile<T> response, work, variance{1, kSpan}, slope{1, kSpan};
  Index count = 0, width = 0;

  explicit ResponseTile(Index outputs) : response(outputs, kSpan), work(outputs, kSpan) {}

  void load(const Responses<T>& in, Index row, Index unit) {
    count = std::min(kSpan, in.units - unit), width = padded<T>(count);
    const View<T> own{in.response + row * in.row_stride, in.output_stride, 1};
    gather(own, 0, in.outputs, unit, count, response);
    gather(in.variance, row, 1, unit, count, variance);
    if (in.slope.data) gather(in.slope, row, 1, unit, count, slope);
  }

  // Writes G times the slopes, and uses `work` for that.
  void store_gated(const Responses<T>& in, T* gated) const {
    for (Index i = 0; i < in.outputs; ++i) {
      multiply(response[i], slope.data, width, work[i]);
      std::copy_n(work[i], count, gated + i * in.units);
    }
  }
};

template <class T>
Index tasks_for(const Responses<T>& in, Index threads) {
  return useful_threads(std::clamp<Index>(in.rows, 1, threads), in.rows * in.outputs * in.units,
                        kGrain);
}

}  // namespace

template <class T>
void Kernels<T>::weighted_gram(const Responses<T>& in, T* gram, T* gated) const {
  const Index q = in.outputs, size = in.diagonal ? q : q * q, tasks = tasks_for(in, threads);
  parallel(tasks, [&](Index task) {
    ResponseTile<T> tile(q);
    const Range rows = share(in.rows, tasks, task);
    for (Index row = rows.begin; row < rows.end; ++row) {
      T* out = gram + row * size;
      std::fill_n(out, size, T(0));
      for (Index unit = 0; unit < in.units; unit += kSpan) {
        tile.load(in, row, unit);
        for (Index i = 0; i < q; ++i)
          multiply(tile.response[i], tile.variance.data, tile.width, tile.work[i]);
        for (Index i = 0, step = in.diagonal ? 1 : kDotRows; i < q; i += step) {
          const Block<const T> weighted{tile.work[i], tile.work.stride};
          const Index n = std::min(step, q - i);
          if (in.diagonal)
            add_dots<T>(weighted, 1, {tile.response[i], 0}, 1, tile.width, out + i, 0);
          else  // these columns of Q, down to its diagonal
            add_dots<T>(weighted, n, tile.response, i + n, tile.width, out + i, 1, q);
        }
        if (gated) tile.store_gated(in, gated + row * q * in.units + unit);
      }
      for (Index i = 0; !in.diagonal && i < q; ++i) {
        for (Index k = 0; k < i; ++k) out[i * q + k] = out[k * q + i];
      }
    }
  });
}

template <class T>
void Kernels<T>::weighted_gram_backward(const Responses<T>& in, const T* grad_gram, T* gated,
                                        const ResponseGradient<T>& grad) const {
  using V = Wide<T>;
  const Index q = in.outputs, size = q * in.units, tasks = tasks_for(in, threads);
  if (in.shared) std::fill_n(grad.response, size, T(0));
  Partials<T> shared(in.shared ? grad.response : nullptr, size, tasks);
  parallel(tasks, [&](Index task) {
    ResponseTile<T> tile(q);
    Tile<T> grad_gated(q, kSpan), sums(2, kSpan);
    if (!gated) grad_gated.clear(q), tile.slope.clear(1);
    const Range rows = share(in.rows, tasks, task);
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index unit = 0; unit < in.units; unit += kSpan) {
        tile.load(in, row, unit);
        if (gated) gather<T>({gated + row * size, in.units, 1}, 0, q, unit, tile.count, grad_gated);
        // `work` gets the gradient of G that comes through the product, but for a factor r.
        if (!in.diagonal)
          set_product<T>({grad_gram + row * q * q, q, 1}, q, q, tile.response, tile.width,
                         tile.work);
        for (Index j = 0; j < tile.width; j += V::size) {
          const V r = V::load(tile.variance.data + j), slope = V::load(tile.slope.data + j);
          UnitGradient<V> of_unit;
          for (Index i = 0; i < q; ++i) {
            const V g = V::load(tile.response[i] + j), from_below = V::load(grad_gated[i] + j);
            const V h = in.diagonal ? V(2 * grad_gram[row * q + i]) * g : V::load(tile.work[i] + j);
            of_unit.add_output(g, h, from_below, r, slope).store(tile.work[i] + j);
          }
          of_unit.variance().store(sums[0] + j), of_unit.slope().store(sums[1] + j);
        }
        std::copy_n(sums[0], tile.count, grad.variance + row * in.units + unit);
        for (Index i = 0; i < q; ++i) {
          T* to = (in.shared ? shared[task] : grad.response + row * size) + i * in.units + unit;
          if (in.shared)
            add_row(tile.work[i], tile.count, to);
          else
            std::copy_n(tile.work[i], tile.count, to);
        }
        if (!gated) continue;
        std::copy_n(sums[1], tile.count, grad.slope + row * in.units + unit);
        tile.store_gated(in, gated + row * size + unit);
      }
    }
  });
  shared.reduce();
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
