// M and Q in one pass over `mean` and `var`. Both kernels cut the units into slices, and leave
// each slice's part of M and Q for `sum_slices`.
//
// Few outputs: a block owns 8 to 32 rows of one slice. The 32 to 8 lanes of a row take turns at
// its packs, and each keeps all of M and of Q's lower triangle in registers.
//
// Many outputs: a block owns some rows of one slice, and one 128 x 128 panel of their Q. It puts
// the moments of a few units in shared memory, and each thread adds them to its own 8 x 8 tile.
#include "cuda/output_moments.h"
#include "cuda/triangle.h"
#include "cuda/weight_tile.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = kTileUnits;

// How many blocks must fit on a multiprocessor at once, which limits a thread's registers.
template <int Outputs, Input Kind>
constexpr int kResident = [] {
  if (Kind == Input::kAny || Outputs > 10) return 1;
  if (Outputs > 4) return kIsBlackwell && Kind == Input::kDenseRelu16 ? 1 : 2;
  return Outputs > 2 ? 3 : 4;
}();

template <class T, int Outputs, Input Kind>
__global__ void __launch_bounds__(kThreads, kResident<Outputs, Kind>)
    output_moments_few_kernel(Grid grid, OutputProblem<T> p) {
  constexpr int N = kPack<T>;
  auto& tile = shared<WeightTile<T, Outputs>>();
  const auto& block =
      BlockPlace::of(grid, p.slices, ceil_div(p.in.rows, p.block_rows), p.block_rows);
  const int lanes = p.block_rows == 8 ? 32 : p.block_rows == 16 ? 16 : 8;
  const int lane = threadIdx.x & (lanes - 1);
  const auto row = [&] { return block.first + threadIdx.x * p.block_rows / kThreads; };
  const int length = int(block.end - block.begin), mine = row() < p.in.rows ? length : 0;
  const auto count_at = [&](int j) { return j < mine ? smaller(mine - j, N) : 0; };

  T M[Outputs] = {}, Q[Outputs * (Outputs + 1) / 2] = {};
  Reader<T, N, Kind> reader(p.in, row(), block.begin + lane * N, count_at(lane * N));
  for (int first = 0, j = lane * N; first < length; first += kTileUnits) {
    tile.fill(p.weights, in_this_turn(0), block.begin + first, block.end);
    __syncthreads();  // the tile is full
    WG_ROLLED
    for (; j < smaller(mine, first + kTileUnits); j += lanes * N) {
      Spread<T> spreads[N];
      take_moments<Outputs, Kind>(p.in, reader, spreads, 0, lanes * N, count_at(j + lanes * N));
      WG_FOR(u, N) {
        const Spread<T> m = spreads[u];
        const UnitWeights<T, Outputs> w = tile.unit(unsigned(j) % kTileUnits / N, u);
        WG_FOR(i, Outputs) {
          const T scaled = m.variance * w.mean[i];
          M[i] += m.mean * w.mean[i];
          Q[lower(i, i)] += m.second() * w.variance[i];
          WG_FOR(k, i + 1) Q[lower(i, k)] += scaled * w.mean[k];
        }
      }
    }
    __syncthreads();  // the tile is free
  }

  WG_ROLLED
  for (int gap = lanes / 2; gap > 0; gap /= 2) {
    WG_FOR(i, Outputs) M[i] += __shfl_xor_sync(kAllLanes, M[i], gap);
    WG_FOR(i, int(lower(Outputs, 0))) Q[i] += __shfl_xor_sync(kAllLanes, Q[i], gap);
  }
  if (lane != 0 || row() >= p.in.rows) return;
  const RowWriter<T> write(p, block.slice, row());
  WG_FOR(i, Outputs) write.output(i, M[i], Q[lower(i, i)]);
  if (p.diagonal) return;
  WG_FOR(i, Outputs) WG_FOR(k, i) write.covariance(i, k, Q[lower(i, k)]);
}

constexpr int kSide = 8, kPanel = 128, kMostRows = 32;

template <class T>
struct Panels {
  static constexpr int N = kPack<T>, kUnits = kThreads / kMostRows * N;
  using Panel = Pack<T>[kUnits][kPanel / N + 1];

  // `other` holds the means of the panel's columns. On Q's diagonal those are `left` again, and
  // it holds the standard deviations.
  Panel left, other;
  Spread<T> hidden[kMostRows][kUnits + 1];

  static WG_DEVICE void fill(Panel& panel, const View<T>& from, Index first_output, int outputs,
                             Index first_unit, int units) {
    const int j = threadIdx.x % kUnits, padded = int(ceil_div(outputs, kSide)) * kSide;
    for (int i = threadIdx.x / kUnits; i < padded; i += kThreads / kUnits) {
      panel[j][i / N][i % N] =
          i < outputs && j < units ? from(first_output + i, first_unit + j) : T(0);
    }
  }
  static WG_DEVICE void read(const Panel& panel, int j, int tile, T (&out)[kSide]) {
    WG_FOR(chunk, kSide / N) {
      const Pack<T> pack = panel[j][tile * (kSide / N) + chunk];
      WG_FOR(u, N) out[chunk * N + u] = pack[u];
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    output_moments_many_kernel(Grid grid, OutputProblem<T> p) {
  using Shared = Panels<T>;
  constexpr int N = kPack<T>;
  auto& panels = shared<Shared>();
  const Index q = p.weights.outputs, panel_count = entries(ceil_div(q, kPanel), p.diagonal);
  const Index row_blocks = ceil_div(p.in.rows, p.block_rows), rest = grid.block() / panel_count;
  const Index first_row = rest % row_blocks * p.block_rows, slice = rest / row_blocks;
  const Entry panel = entry_at(grid.block() % panel_count, p.diagonal);
  const bool central = panel.i == panel.k;
  const int rows = items_before(p.in.rows, first_row, p.block_rows);
  const int outputs = items_before(q, panel.i * kPanel, kPanel);

  constexpr int kAcross = kPanel / kSide;
  const int side = int(ceil_div(outputs, kSide));
  const int tiles = central ? int(entries(side, p.diagonal)) : side * kAcross;
  const int r = threadIdx.x / tiles, index = threadIdx.x % tiles;
  const Entry tile =
      central ? entry_at(index, p.diagonal) : Entry{index / kAcross, index % kAcross};
  const bool on_diagonal = central && tile.i == tile.k;

  T M[kSide] = {}, variance[kSide] = {}, Q[kSide][kSide] = {};
  const Index end = p.slices.end(slice);
  for (Index first = p.slices.begin(slice); first < end; first += Shared::kUnits) {
    const int units = items_before(end, first, Shared::kUnits);
    const int row = threadIdx.x / (Shared::kUnits / N), j = threadIdx.x % (Shared::kUnits / N) * N;
    if (row < rows) {
      const Reader<T> pack(p.in, first_row + row, first + j, items_before(units, j, N));
      Spread<T> m[N];
      moments(p.in, pack, m);
      WG_FOR(u, N) panels.hidden[row][j + u] = m[u];
    }
    Shared::fill(panels.left, p.weights.mean, panel.i * kPanel, outputs, first, units);
    Shared::fill(panels.other, central ? p.weights.std : p.weights.mean, panel.k * kPanel,
                 central ? outputs : kPanel, first, units);
    __syncthreads();  // the panels are full
    WG_ROLLED
    for (int unit = 0; r < rows && unit < units; ++unit) {
      const Spread<T> m = panels.hidden[r][unit];
      T a[kSide], b[kSide];
      Shared::read(panels.left, unit, int(tile.i), a);
      if (on_diagonal) {
        Shared::read(panels.other, unit, int(tile.i), b);
        WG_FOR(i, kSide) {
          M[i] += m.mean * a[i];
          variance[i] += m.variance * a[i] * a[i] + m.second() * b[i] * b[i];
        }
      }
      if (p.diagonal) continue;
      Shared::read(central ? panels.left : panels.other, unit, int(tile.k), b);
      WG_FOR(i, kSide) WG_FOR(k, kSide) Q[i][k] += m.variance * a[i] * b[k];
    }
    __syncthreads();  // the panels are free
  }

  if (r >= rows) return;
  const RowWriter<T> write(p, slice, first_row + r);
  const Index top = panel.i * kPanel + tile.i * kSide, left = panel.k * kPanel + tile.k * kSide;
  if (on_diagonal) WG_FOR(i, kSide) write.output(top + i, M[i], variance[i]);
  if (p.diagonal) return;
  WG_FOR(i, kSide) WG_FOR(k, kSide) {
    if (k < i || !on_diagonal) write.covariance(top + i, left + k, Q[i][k]);
  }
}

}  // namespace

template <class T>
void Kernels<T>::output_moments(const StoredHidden& in, const Weights<T>& weights, bool diagonal,
                                Pair<T> out) const {
  const Index q = weights.outputs;
  const auto run = [&](auto kernel, int block_rows, Index blocks, const Slices& slices) {
    const OutputProblem<T> p(queue, in, weights, diagonal, block_rows, slices, out);
    launch(queue, kernel, blocks * slices.count, kThreads, p);
    p.finish(queue);
  };
  const bool few = with_few_outputs<T>(q, [&](auto capacity) {
    const int block_rows = in.rows <= 8 ? 8 : in.rows <= 16 ? 16 : 32;
    const Index blocks = ceil_div(in.rows, block_rows);
    with_input<T>(in, [&](auto kind) {
      run(output_moments_few_kernel<T, decltype(capacity)::value, kind()>, block_rows, blocks,
          slices_of(queue, in.units, blocks, kTileUnits, 1 << 14));
    });
  });
  if (few) return;
  const Index tiles = entries(ceil_div(smaller<Index>(q, kPanel), kSide), diagonal);
  const int block_rows = int(smaller<Index>(kThreads / tiles, kMostRows));
  const Index blocks = ceil_div(in.rows, block_rows) * entries(ceil_div(q, kPanel), diagonal);
  // A part of Q is large here, so a quarter of the usual slices must do.
  run(output_moments_many_kernel<T>, block_rows, blocks,
      slices_of(queue, in.units, 4 * blocks, Panels<T>::kUnits, 1 << 16));
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
