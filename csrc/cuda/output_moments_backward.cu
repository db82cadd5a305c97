// All four gradients in one pass over `mean` and `var`, whose moments are made again. With G the
// gradient of Q plus its transpose, a unit with weights N(a, b^2) has t = G a, and then
//   grad E[phi] = grad_M . a     grad Var[phi] = t . a / 2     grad E[phi^2] = diag(G) . b^2 / 2
//   grad a = grad_M E[phi] + t Var[phi]     grad b = diag(G) b E[phi^2]     (summed over the rows)
// Both kernels cut the rows into slices, and leave each slice's part of the last two for
// `sum_slices`.
//
// Few outputs: a thread owns one pack of units down a slice, with their weights and the weights'
// gradients in registers. The block keeps grad_M and G for a few rows in shared memory.
//
// Many outputs: a warp owns 8 packs of units down a slice, 4 rows at a time. Each quarter of the
// warp owns one of those rows for the moments, and 8 of every 32 outputs for the products.
#include "cuda/output_moments.h"
#include "math/orthant.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 128;

constexpr int kStagedRows = 16;

// A thread holds four numbers for each of its units and outputs, so past a point it takes half
// a pack.
template <class T, int Outputs>
constexpr int kUnits = Outputs * sizeof(T) <= 16 ? kPack<T> : kPack<T> / 2;

// How many blocks must fit on a multiprocessor at once, which limits a thread's registers.
template <int Outputs, Input Kind>
constexpr int kResident = Kind == Input::kAny || Outputs > 10 ? 1
                          : Outputs > 2                       ? 4 - kIsBlackwell
                                                              : 5;

template <class T, int Outputs>
struct Staged {
  static constexpr int N = kPack<T>, kByM = int(lower(Outputs, 0));
  static constexpr int kChunks = (kByM + Outputs + N - 1) / N;

  Pack<T> rows[kStagedRows][kChunks];                       // G's lower triangle, then grad_M
  Pack<T, kUnits<T, Outputs>> variance[Outputs][kThreads];  // b^2; each thread reads its own

  WG_DEVICE void fill(const GradientProblem<T>& p, Index first_row, int count) {
    for (int at = threadIdx.x; at < kChunks * N; at += kThreads) {
      int i = 0, k = at;
      while (k > i && i < Outputs) k -= ++i;
      const auto column = i < Outputs ? p.G_column(i, k) : p.grad_M_column(k);
      T entries[kStagedRows] = {};  // all are asked for before any is waited for
      if (column.data) {
        const T* entry = column.data + first_row * column.stride;
        WG_FOR(r, kStagedRows) entries[r] = *entry, entry += r + 1 < count ? column.stride : 0;
      }
      WG_FOR(r, kStagedRows) rows[r][at / N][at % N] = column.scale * entries[r];
    }
  }
};

template <class T, int Outputs, Input Kind>
__global__ void __launch_bounds__(kThreads, kResident<Outputs, Kind>)
    output_moments_backward_few_kernel(Grid grid, GradientProblem<T> p) {
  using Shared = Staged<T, Outputs>;
  constexpr int N = kUnits<T, Outputs>;
  auto& staged = shared<Shared>();
  const auto& block = BlockPlace::of(grid, p.slices, p.unit_blocks, kThreads * N);
  const auto unit = [&] { return block.first + threadIdx.x * N; };
  const int q = int(p.weights.outputs), count = items_before(p.in.units, unit(), N);
  const int length = int(block.end - block.begin);

  Pack<T, N> a[Outputs], grad_a[Outputs] = {}, grad_b[Outputs] = {};
  WG_FOR(i, Outputs) {
    a[i] = load<N>(p.weights.mean, i, unit(), i < q ? count : 0);
    Pack<T, N> b = load<N>(p.weights.std, i, unit(), i < q ? count : 0);
    WG_FOR(u, N) b[u] *= b[u];
    staged.variance[i][threadIdx.x] = b;
  }

  Reader<T, N, Kind> reader(p.in, block.begin, unit(), count);
  Index offset = block.begin * p.in.units + unit();
  for (int first = 0; first < length; first += kStagedRows) {
    const int rows = smaller(length - first, kStagedRows);
    staged.fill(p, block.begin + first, rows);
    __syncthreads();  // the rows are staged
    WG_ROLLED
    for (int r = 0; count > 0 && r < rows; ++r) {
      Moments<T> m[N];
      moments<Kind>(p.in, reader, m);
      reader.move(p.in, 1, 0, first + r + 1 < length ? count : 0);

      Pack<T> chunk;
      const auto read = [&](int at) {  // in order, so that each chunk is loaded once
        if (at % Shared::N == 0) chunk = staged.rows[r][at / Shared::N];
        return chunk[at % Shared::N];
      };
      MomentGradient<T, N> grad;
      Pack<T, N> t[Outputs];
      WG_FOR(i, Outputs) {
        WG_FOR(k, i) {
          const T g = read(int(lower(i, k)));
          WG_FOR(u, N) {
            t[i][u] = k == 0 ? g * a[k][u] : t[i][u] + g * a[k][u];
            t[k][u] += g * a[i][u];
          }
        }
        const T g = read(int(lower(i, i)));
        const Pack<T, N> variance = staged.variance[i][threadIdx.x];
        WG_FOR(u, N) {
          t[i][u] = i == 0 ? g * a[i][u] : t[i][u] + g * a[i][u];
          grad.second[u] += g * variance[u];
          grad_b[i][u] += g * (m[u].variance + m[u].mean * m[u].mean);
        }
      }
      WG_FOR(i, Outputs) {
        const T grad_M = read(Shared::kByM + i);
        WG_FOR(u, N) {
          grad.mean[u] += grad_M * a[i][u];
          grad.variance[u] += t[i][u] * a[i][u];
          grad_a[i][u] += grad_M * m[u].mean;
          grad_a[i][u] += t[i][u] * m[u].variance;
        }
      }
      WG_FOR(u, N) grad.variance[u] *= T(0.5), grad.second[u] *= T(0.5);
      grad.template store<Kind>(m, p.in.format, p.grad_hidden, offset, count);
      offset += p.in.units;
    }
    __syncthreads();  // the staged rows are free
  }

  WG_FOR(i, Outputs) {
    if (i >= q) continue;
    const Index at = i * p.in.units + unit();
    if (p.grad_mean.data) store(p.grad_mean.of(block.slice) + at, grad_a[i], count);
    if (!p.grad_std.data) continue;
    const Pack<T, N> b = load<N>(p.weights.std, i, unit(), count);
    WG_FOR(u, N) grad_b[i][u] *= b[u];
    store(p.grad_std.of(block.slice) + at, grad_b[i], count);
  }
}

constexpr int kQuarters = 4, kQuarter = kWarp / kQuarters, kGroup = 8;

template <class T>
WG_DEVICE T sum_quarters(T x) {
  x += __shfl_xor_sync(kAllLanes, x, kQuarter);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * kQuarter);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    output_moments_backward_many_kernel(Grid grid, GradientProblem<T> p) {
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
    const Reader<T> pack(p.in, first + quarter, unit, mine);
    Moments<T> m[N];
    moments(p.in, pack, m);

    MomentGradient<T> grad;
    for (Index base = 0; base < q; base += kQuarters * kGroup) {
      const Index top = base + quarter * kGroup;
      const int outputs = count > 0 ? items_before(q, top, kGroup) : 0;
      Pack<T> grad_a[kGroup] = {}, grad_b[kGroup] = {};
      WG_ROLLED
      for (int r = 0; r < rows; ++r) {
        Spread<T> of_row[N];
        WG_FOR(u, N) {
          of_row[u] = {__shfl_sync(kAllLanes, m[u].mean, r * kQuarter + lane),
                       __shfl_sync(kAllLanes, m[u].variance, r * kQuarter + lane)};
        }
        Pack<T> t[kGroup] = {};
        if (outputs > 0 && !p.grad_out.diagonal) {
          add_symmetric_product(p.grad_out.Q + (first + r) * q * q, q, top, p.weights.mean, unit,
                                count, t);
        }
        MomentGradient<T> share;
        WG_FOR(i, kGroup) {
          if (i >= outputs) continue;
          const Pack<T> a = load<N>(p.weights.mean, top + i, unit, count);
          const Pack<T> b = load<N>(p.weights.std, top + i, unit, count);
          const T grad_M = p.grad_M(first + r, top + i), g = p.G_diagonal(first + r, top + i);
          WG_FOR(u, N) {
            const T product = p.grad_out.diagonal ? g * a[u] : t[i][u];
            share.mean[u] += grad_M * a[u];
            share.variance[u] += product * a[u];
            share.second[u] += g * b[u] * b[u];
            grad_a[i][u] += grad_M * of_row[u].mean + product * of_row[u].variance;
            grad_b[i][u] += g * b[u] * of_row[u].second();
          }
        }
        WG_FOR(u, N) {
          const T mean = sum_quarters(share.mean[u]), variance = sum_quarters(share.variance[u]);
          const T second = sum_quarters(share.second[u]);
          if (r != quarter) continue;
          grad.mean[u] += mean, grad.variance[u] += T(0.5) * variance,
              grad.second[u] += T(0.5) * second;
        }
      }
      WG_FOR(i, kGroup) {
        if (i >= outputs) continue;
        const Index offset = (top + i) * p.in.units + unit;
        if (p.grad_mean.data)
          add_to(p.grad_mean.of(slice) + offset, grad_a[i], count, first == begin);
        if (p.grad_std.data)
          add_to(p.grad_std.of(slice) + offset, grad_b[i], count, first == begin);
      }
    }
    grad.store(m, p.in.format, p.grad_hidden, (first + quarter) * p.in.units + unit, mine);
  }
}

}  // namespace

template <class T>
void Kernels<T>::output_moments_backward(const StoredHidden& in, const Weights<T>& weights,
                                         const OutputGradient<T>& grad_out,
                                         StoredGradient grad_hidden, Pair<T> grad_weights) const {
  const auto run = [&](auto kernel, int block_units) {
    const Index blocks = ceil_div(in.units, block_units);
    // With at least as many rows as outputs, a slice's parts are no larger than what it reads.
    const Index grain = smaller<Index>(ceil_div(weights.outputs, 8), 16) * 8;
    const Slices slices = slices_of(queue, in.rows, blocks, grain, 512 * grain);
    const GradientProblem<T> p(queue, in, weights, grad_out, grad_hidden, blocks, slices,
                               grad_weights);
    launch(queue, kernel, blocks * slices.count, kThreads, p);
    p.finish(queue);
  };
  const bool few = with_few_outputs<T>(weights.outputs, [&](auto capacity) {
    constexpr int kOutputs = capacity();
    with_input<T>(in, [&](auto kind) {
      run(output_moments_backward_few_kernel<T, kOutputs, kind()>, kThreads * kUnits<T, kOutputs>);
    });
  });
  if (!few) run(output_moments_backward_many_kernel<T>, kThreads / kQuarters * kPack<T>);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
