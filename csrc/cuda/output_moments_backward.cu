// All four gradients in one pass over `mean` and `var`, whose moments are made again. With G the
// gradient of Q plus its transpose, a unit with weights N(a, b^2) has t = G a, and then
//   by E[phi] = by_M . a     by Var[phi] = t . a / 2     by E[phi^2] = diag(G) . b^2 / 2
//   by a = by_M E[phi] + t Var[phi]     by b = diag(G) b E[phi^2]     (summed over the rows)
// Both kernels cut the rows into slices, and leave each slice's part of the last two for
// `sum_slices`.
//
// Few outputs: a thread owns one pack of units down a slice, with their weights and the weights'
// gradients in registers. The block keeps by_M and G for a few rows in shared memory.
//
// Many outputs: a warp owns 8 packs of units down a slice, 4 rows at a time. Each quarter of the
// warp owns one of those rows for the moments, and 8 of every 32 outputs for the products.
#include "cuda/hidden.h"
#include "cuda/sums.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
struct Problem {
  StoredHidden in;
  Weights<T> weights;
  OutputGradient<T> by_out;
  StoredGradient by_hidden;
  Index unit_blocks;
  Slices slices;
  Parts<T> by_mean, by_std;

  WG_DEVICE T by_M(Index row, Index i) const { return by_out.M[row * weights.outputs + i]; }
  WG_DEVICE T G(Index row, Index i, Index k) const {
    const Index q = weights.outputs;
    if (by_out.diagonal) return i == k ? T(2) * by_out.Q[row * q + i] : T(0);
    return by_out.Q[(row * q + i) * q + k];
  }
};

constexpr int kStagedRows = 8;

// A thread holds three numbers for each of its units and outputs, so past a point it takes half
// a pack.
template <class T, int Outputs>
constexpr int kUnits = Outputs * sizeof(T) <= 40 ? kPack<T> : kPack<T> / 2;

template <class T, int Outputs>
struct Staged {
  static constexpr int kByM = Outputs, kDiagonal = Outputs + 1, kLines = Outputs + 2;
  static constexpr int N = kPack<T>, kChunks = (Outputs + N - 1) / N;

  Pack<T> lines[kStagedRows][kLines][kChunks];              // G's rows, by_M, and G's diagonal
  Pack<T, kUnits<T, Outputs>> variance[Outputs][kThreads];  // b^2; each thread reads its own

  WG_DEVICE void fill(const Problem<T>& p, Index first_row, int rows) {
    constexpr int kWidth = kChunks * N;
    const int q = int(p.weights.outputs);
    for (int at = threadIdx.x; at < rows * kLines * kWidth; at += kThreads) {
      const int r = at / (kLines * kWidth), line = at / kWidth % kLines, k = at % kWidth;
      const int i = line < Outputs ? line : k;
      T value = T(0);
      if (i < q && k < q)
        value = line == kByM ? p.by_M(first_row + r, k) : p.G(first_row + r, i, k);
      lines[r][line][k / N][k % N] = value;
    }
  }
  WG_DEVICE void read(int r, int line, T (&out)[kChunks * N]) const {
    WG_FOR(chunk, kChunks) {
      const Pack<T> pack = lines[r][line][chunk];
      WG_FOR(k, N) out[chunk * N + k] = pack[k];
    }
  }
};

template <class T, int Outputs>
__global__ void __launch_bounds__(kThreads, 1)
    output_moments_backward_few_kernel(Grid grid, Problem<T> p) {
  using Shared = Staged<T, Outputs>;
  constexpr int N = kUnits<T, Outputs>, kWidth = Shared::kChunks * Shared::N;
  auto& staged = shared<Shared>();
  const Index slice = grid.block() / p.unit_blocks, end = p.slices.end(slice);
  const Index unit = (grid.block() % p.unit_blocks * kThreads + threadIdx.x) * N;
  const int q = int(p.weights.outputs), count = items_before(p.in.units, unit, N);

  Pack<T, N> a[Outputs], by_a[Outputs] = {}, by_b[Outputs] = {};
  WG_FOR(i, Outputs) {
    a[i] = load<N>(p.weights.mean, i, unit, i < q ? count : 0);
    Pack<T, N> b = load<N>(p.weights.std, i, unit, i < q ? count : 0);
    WG_FOR(u, N) b[u] *= b[u];
    staged.variance[i][threadIdx.x] = b;
  }

  Fetched<T, N> next(p.in, p.slices.begin(slice), unit, count);
  for (Index first = p.slices.begin(slice); first < end; first += kStagedRows) {
    const int rows = items_before(end, first, kStagedRows);
    staged.fill(p, first, rows);
    __syncthreads();  // the rows are staged
    WG_ROLLED
    for (int r = 0; count > 0 && r < rows; ++r) {
      const Index row = first + r;
      const Pack<T, N> mu = next.mean(p.in.format), v = next.var(p.in.format);
      next = Fetched<T, N>(p.in, row + 1, unit, row + 1 < end ? count : 0);
      Moments<T> m[N];
      moments(p.in.activation, mu, v, m);

      MomentGradient<T, N> by;
      T line[kWidth];
      staged.read(r, Shared::kByM, line);
      WG_FOR(i, Outputs) WG_FOR(u, N) {
        by.mean[u] += line[i] * a[i][u];
        by_a[i][u] += line[i] * m[u].mean;
      }
      staged.read(r, Shared::kDiagonal, line);
      WG_FOR(i, Outputs) {
        const Pack<T, N> variance = staged.variance[i][threadIdx.x];
        WG_FOR(u, N) {
          by.second[u] += line[i] * variance[u];
          by_b[i][u] += line[i] * (m[u].variance + m[u].mean * m[u].mean);
        }
      }
      WG_FOR(i, Outputs) {
        staged.read(r, i, line);
        WG_FOR(u, N) {
          T t = line[0] * a[0][u];
          WG_FOR(k, Outputs - 1) t += line[k + 1] * a[k + 1][u];
          by.variance[u] += t * a[i][u];
          by_a[i][u] += t * m[u].variance;
        }
      }
      WG_FOR(u, N) by.variance[u] *= T(0.5), by.second[u] *= T(0.5);
      by.store(m, p.in.format, p.by_hidden, row * p.in.units + unit, count);
    }
    __syncthreads();  // the staged rows are free
  }

  WG_FOR(i, Outputs) {
    if (i >= q) continue;
    const Index offset = i * p.in.units + unit;
    if (p.by_mean.data) store(p.by_mean.of(slice) + offset, by_a[i], count);
    if (!p.by_std.data) continue;
    const Pack<T, N> b = load<N>(p.weights.std, i, unit, count);
    WG_FOR(u, N) by_b[i][u] *= b[u];
    store(p.by_std.of(slice) + offset, by_b[i], count);
  }
}

constexpr int kQuarters = 4, kQuarter = kWarp / kQuarters, kGroup = 8;

template <class T>
WG_DEVICE T sum_quarters(T x) {
  x += __shfl_xor_sync(kAllLanes, x, kQuarter);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * kQuarter);
}

// t = G a, for kGroup outputs of one row. Outputs past the last repeat it.
template <class T>
WG_DEVICE void multiply(const Problem<T>& p, Index row, Index first_output, Index unit, int count,
                        Pack<T> (&t)[kGroup]) {
  constexpr int N = kPack<T>;
  const Index q = p.weights.outputs;
  const int last = items_before(q, first_output, kGroup) - 1;
  const T* column = p.by_out.Q + row * q * q + first_output;  // G is symmetric
  for (Index k = 0; k < q; ++k, column += q) {
    const Pack<T> a = load<N>(p.weights.mean, k, unit, count);
    WG_FOR(i, kGroup) {
      const T g = column[smaller(i, last)];
      WG_FOR(u, N) t[i][u] += g * a[u];
    }
  }
}

// Adds to a part that only this thread touches.
template <class T>
WG_DEVICE void add_to(T* part, Pack<T> value, int count, bool first) {
  const Pack<T> before = load<kPack<T>>(View<T>{part, 0, 1}, 0, 0, first ? 0 : count);
  WG_FOR(u, kPack<T>) value[u] += before[u];
  store(part, value, count);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    output_moments_backward_many_kernel(Grid grid, Problem<T> p) {
  constexpr int N = kPack<T>;
  const int warp = threadIdx.x / kWarp, quarter = threadIdx.x % kWarp / kQuarter;
  const int lane = threadIdx.x % kQuarter;
  const Index q = p.weights.outputs, slice = grid.block() / p.unit_blocks;
  const Index begin = p.slices.begin(slice), end = p.slices.end(slice);
  const Index unit =
      (grid.block() % p.unit_blocks * (kThreads / kQuarters) + warp * kQuarter + lane) * N;
  const int count = items_before(p.in.units, unit, N);

  for (Index first = begin; first < end; first += kQuarters) {
    const int rows = items_before(end, first, kQuarters), mine = quarter < rows ? count : 0;
    const Fetched<T> pack(p.in, first + quarter, unit, mine);
    const Pack<T> mu = pack.mean(p.in.format), v = pack.var(p.in.format);
    Moments<T> m[N];
    moments(p.in.activation, mu, v, m);

    MomentGradient<T> by;
    for (Index base = 0; base < q; base += kQuarters * kGroup) {
      const Index top = base + quarter * kGroup;
      const int outputs = count > 0 ? items_before(q, top, kGroup) : 0;
      Pack<T> by_a[kGroup] = {}, by_b[kGroup] = {};
      WG_ROLLED
      for (int r = 0; r < rows; ++r) {
        Spread<T> of_row[N];
        WG_FOR(u, N) {
          of_row[u] = {__shfl_sync(kAllLanes, m[u].mean, r * kQuarter + lane),
                       __shfl_sync(kAllLanes, m[u].variance, r * kQuarter + lane)};
        }
        Pack<T> t[kGroup] = {};
        if (outputs > 0 && !p.by_out.diagonal) multiply(p, first + r, top, unit, count, t);
        MomentGradient<T> share;
        WG_FOR(i, kGroup) {
          if (i >= outputs) continue;
          const Pack<T> a = load<N>(p.weights.mean, top + i, unit, count);
          const Pack<T> b = load<N>(p.weights.std, top + i, unit, count);
          const T by_M = p.by_M(first + r, top + i), g = p.G(first + r, top + i, top + i);
          WG_FOR(u, N) {
            const T product = p.by_out.diagonal ? g * a[u] : t[i][u];
            share.mean[u] += by_M * a[u];
            share.variance[u] += product * a[u];
            share.second[u] += g * b[u] * b[u];
            by_a[i][u] += by_M * of_row[u].mean + product * of_row[u].variance;
            by_b[i][u] += g * b[u] * of_row[u].second();
          }
        }
        WG_FOR(u, N) {
          const T mean = sum_quarters(share.mean[u]), variance = sum_quarters(share.variance[u]);
          const T second = sum_quarters(share.second[u]);
          if (r != quarter) continue;
          by.mean[u] += mean, by.variance[u] += T(0.5) * variance, by.second[u] += T(0.5) * second;
        }
      }
      WG_FOR(i, kGroup) {
        if (i >= outputs) continue;
        const Index offset = (top + i) * p.in.units + unit;
        if (p.by_mean.data) add_to(p.by_mean.of(slice) + offset, by_a[i], count, first == begin);
        if (p.by_std.data) add_to(p.by_std.of(slice) + offset, by_b[i], count, first == begin);
      }
    }
    by.store(m, p.in.format, p.by_hidden, (first + quarter) * p.in.units + unit, mine);
  }
}

}  // namespace

template <class T>
void Kernels<T>::output_moments_backward(const StoredHidden& in, const Weights<T>& weights,
                                         const OutputGradient<T>& by_out, StoredGradient by_hidden,
                                         Pair<T> by_weights) const {
  const auto run = [&](auto kernel, int block_units) {
    const Index blocks = ceil_div(in.units, block_units), size = weights.outputs * in.units;
    // With at least as many rows as outputs, a slice's parts are no larger than what it reads.
    const Index grain = smaller<Index>(ceil_div(weights.outputs, kStagedRows), 16) * kStagedRows;
    const Slices slices = slices_of(queue, in.rows, blocks, grain, 512 * grain);
    const Problem<T> p{in,
                       weights,
                       by_out,
                       by_hidden,
                       blocks,
                       slices,
                       {queue, by_weights.first, slices.count, size},
                       {queue, by_weights.second, slices.count, size}};
    launch(queue, kernel, blocks * slices.count, kThreads, p);
    p.by_mean.finish(queue);
    p.by_std.finish(queue);
  };
  const bool few = with_few_outputs<T>(weights.outputs, [&](auto capacity) {
    run(output_moments_backward_few_kernel<T, capacity()>, kThreads * kUnits<T, capacity()>);
  });
  if (!few) run(output_moments_backward_many_kernel<T>, kThreads / kQuarters * kPack<T>);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
