// G diag(r) G^T for each row of a batch, and G times the slopes.
//
// Forward: a warp owns one square tile of a row's result, over one slice of the units. Its lanes
// take turns at the units, with the sums in registers. Up to ten outputs are one tile
// in float32, so G is read once.
//
// Backward: a thread owns one pack of units, down a slice of the rows. If the rows share G, each
// slice leaves its part of G's gradient for `sum_slices`.
#include "cuda/sums.h"
#include "cuda/triangle.h"
#include "math/weighted_gram.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp, kGroup = 10;

template <class T>
constexpr int kSide = is_single<T> ? 10 : 6;

// One warp's share: the outputs from `top` on, of one row, over some units.
template <class T>
struct GramTask {
  static constexpr int Side = kSide<T>;
  const Responses<T>& in;
  Index row, top, begin, end;
  T* out;
  int outputs = items_before(in.outputs, top, Side), lane = threadIdx.x % kWarp;

  template <int N>
  WG_DEVICE void read(Index first_output, int count, Index unit, T (&g)[N]) const {
    const T* at = in.response + row * in.row_stride + first_output * in.output_stride + unit;
    WG_FOR(i, N) g[i] = *at, at += i + 1 < count ? in.output_stride : 0;
  }
  WG_DEVICE void write(int i, Index column, T part) const {
    if (i >= outputs || (in.diagonal && column != top + i)) return;
    const T sum = sum_lanes(part, kWarp);
    if (lane != 0) return;
    if (in.diagonal)
      out[column] = sum;
    else
      out[(top + i) * in.outputs + column] = out[column * in.outputs + top + i] = sum;
  }

  WG_DEVICE void on_the_diagonal(T* gated) const {
    T sums[Side * (Side + 1) / 2] = {}, g[Side];
    WG_ROLLED
    for (Index unit = begin + lane; unit < end; unit += kWarp) {
      const T r = in.variance(row, unit), slope = gated ? in.slope(row, unit) : T(0);
      read(top, outputs, unit, g);
      WG_FOR(i, Side) WG_FOR(k, i + 1) sums[lower(i, k)] += r * g[i] * g[k];
      if (!gated) continue;
      T* to = gated + (row * in.outputs + top) * in.units + unit;
      WG_FOR(i, Side) {
        if (i < outputs) *to = g[i] * slope, to += in.units;
      }
    }
    WG_FOR(i, Side) WG_FOR(k, i + 1) write(i, top + k, sums[lower(i, k)]);
  }

  // Half a tile, which takes as many registers as a triangle.
  WG_DEVICE void below_the_diagonal(Index left) const {
    T sums[Side][Side / 2] = {}, g[Side], other[Side / 2];
    WG_ROLLED
    for (Index unit = begin + lane; unit < end; unit += kWarp) {
      const T r = in.variance(row, unit);
      read(top, outputs, unit, g), read(left, Side / 2, unit, other);
      WG_FOR(i, Side) WG_FOR(k, Side / 2) sums[i][k] += g[i] * (r * other[k]);
    }
    WG_FOR(i, Side) WG_FOR(k, Side / 2) write(i, left + k, sums[i][k]);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weighted_gram_kernel(Grid grid, Responses<T> in, Slices slices, Parts<T> gram, T* gated) {
  const Index q = in.outputs, tiles = entries(ceil_div(q, kSide<T>), in.diagonal);
  const Index warp = grid.block() * kWarps + threadIdx.x / kWarp;
  const Index slice = warp / tiles % slices.count, row = warp / tiles / slices.count;
  if (row >= in.rows) return;
  const Entry tile = entry_at(warp % tiles, in.diagonal);
  T* out = gram.of(slice) + row * q * (in.diagonal ? 1 : q);
  const GramTask<T> task{in, row, tile.i * kSide<T>, slices.begin(slice), slices.end(slice), out};
  if (tile.i == tile.k) return task.on_the_diagonal(gated);
  WG_ROLLED
  for (int half = 0; half < 2; ++half) task.below_the_diagonal((2 * tile.k + half) * kSide<T> / 2);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weighted_gram_backward_kernel(Grid grid, Responses<T> in, Slices slices, const T* grad_gram,
                                  T* gated, ResponseGradient<T> grad) {
  constexpr int N = kPack<T>;
  const Index q = in.outputs, packs = ceil_div(in.units, N);
  const Index task = grid.block() * kThreads + threadIdx.x;
  const Index slice = task / packs, unit = task % packs * N;
  if (slice >= slices.count) return;
  const int count = items_before(in.units, unit, N);

  for (Index row = slices.begin(slice); row < slices.end(slice); ++row) {
    const View<T> G{in.response + row * in.row_stride, in.output_stride, 1};
    const Pack<T> r = load<N>(in.variance, row, unit, count);
    const Pack<T> slope = load<N>(in.slope, row, unit, gated ? count : 0);
    UnitGradient<T> of_unit[N];
    for (Index top = 0; top < q; top += kGroup) {
      Pack<T> h[kGroup] = {}, g[kGroup], from_below[kGroup];
      WG_FOR(i, kGroup) {
        const int wanted = top + i < q ? count : 0;
        g[i] = load<N>(G, top + i, unit, wanted);
        from_below[i] =
            load<N>(View<T>{gated, in.units, 1}, row * q + top + i, unit, gated ? wanted : 0);
      }
      if (!in.diagonal) add_symmetric_product(grad_gram + row * q * q, q, top, G, unit, count, h);
      WG_FOR(i, kGroup) {
        if (top + i >= q) continue;
        Pack<T> grad_g;
        WG_FOR(u, N) {
          if (in.diagonal) h[i][u] = 2 * grad_gram[row * q + top + i] * g[i][u];
          grad_g[u] = of_unit[u].add_output(g[i][u], h[i][u], from_below[i][u], r[u], slope[u]);
          g[i][u] *= slope[u];
        }
        const Index at = (top + i) * in.units + unit;
        add_to(grad.response + slice * q * in.units + at, grad_g, count,
               row == slices.begin(slice));
        if (gated) store(gated + row * q * in.units + at, g[i], count);
      }
    }
    Pack<T> grad_r, grad_slope;
    WG_FOR(u, N) grad_r[u] = of_unit[u].variance(), grad_slope[u] = of_unit[u].slope();
    store(grad.variance + row * in.units + unit, grad_r, count);
    if (gated) store(grad.slope + row * in.units + unit, grad_slope, count);
  }
}

}  // namespace

template <class T>
void Kernels<T>::weighted_gram(const Responses<T>& in, T* gram, T* gated) const {
  const Index q = in.outputs, warps = in.rows * entries(ceil_div(q, kSide<T>), in.diagonal);
  const Slices slices = slices_of(queue, in.units, ceil_div(warps, kWarps), 8 * kWarp, 1 << 16);
  const Parts<T> parts(queue, gram, slices.count, in.rows * q * (in.diagonal ? 1 : q));
  launch(queue, weighted_gram_kernel<T>, ceil_div(warps * slices.count, kWarps), kThreads, in,
         slices, parts, gated);
  parts.finish(queue);
}

template <class T>
void Kernels<T>::weighted_gram_backward(const Responses<T>& in, const T* grad_gram, T* gated,
                                        const ResponseGradient<T>& grad) const {
  const Index packs = ceil_div(in.units, kPack<T>);
  const Slices slices =
      slices_of(queue, in.rows, ceil_div(packs, kThreads / 4), 1, in.shared ? 4096 : 1);
  const Parts<T> parts(queue, in.shared ? grad.response : nullptr, slices.count,
                       in.outputs * in.units);
  const ResponseGradient<T> to{grad.variance, grad.slope, in.shared ? parts.data : grad.response};
  launch(queue, weighted_gram_backward_kernel<T>, ceil_div(packs * slices.count, kThreads),
         kThreads, in, slices, grad_gram, gated, to);
  parts.finish(queue);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
