// Draws from the real network. An item is one example's group of four draws.
//
// standard_normal: a thread owns one unit of one item.
//
// conditional_moments: a warp owns one item, one slice of the units and up to ten outputs, and
// the block's eight warps share the weights. The slices depend on the width alone, so an
// example's result does not depend on the batch that it came in.
#include "cuda/hidden.h"
#include "cuda/sums.h"
#include "cuda/weight_tile.h"
#include "math/philox.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = kTileUnits, kItems = kThreads / kWarp, kMostOutputs = 10;
constexpr Index kSliceUnits = 1 << 13;

struct Item {
  Index row, group;

  WG_DEVICE Item(const Draws& draws, Index number)
      : row(number / ceil_div(draws.count, 4)), group(number % ceil_div(draws.count, 4)) {}

  template <class T>
  WG_DEVICE Four<T> normals(const Draws& draws, std::uint64_t seed, Index unit) const {
    using Word = std::uint32_t;
    return standard_normals<T>(philox(seed, Word(draws.first_unit + unit),
                                      Word(draws.first_example + row),
                                      Word(draws.first_draw / 4 + group), Word(draws.stream)));
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    standard_normal_kernel(Grid grid, Index rows, Index units, Draws draws, T* out) {
  const Index i = grid.block() * kThreads + threadIdx.x, unit = i % units;
  const Item item(draws, i / units);
  if (item.row >= rows) return;
  const Four<T> normals = item.normals<T>(draws, *draws.seed, unit);
  WG_FOR(k, 4) {
    const Index draw = 4 * item.group + k;
    if (draw < draws.count) out[(item.row * draws.count + draw) * units + unit] = normals.at[k];
  }
}

template <class T>
static WG_DEVICE_CALL T apply_any(int kind, T y, T parameter) {
  return with_activation(kind, [=](auto phi) { return phi.apply(y, parameter); });
}

template <class T>
struct Problem {
  Hidden<T> in;
  Weights<T> weights;
  Draws draws;
  Index item_blocks;
  Slices slices;
  Parts<T> centre, spread;
};

template <class T, int Outputs>
__global__ void __launch_bounds__(kThreads, 1) conditional_moments_kernel(Grid grid, Problem<T> p) {
  constexpr int N = kPack<T>;
  auto& tile = shared<WeightTile<T, Outputs>>();
  const Index rest = grid.block() / p.item_blocks, slice = rest % p.slices.count;
  const Index q = p.weights.outputs, top = rest / p.slices.count * Outputs;
  const Item item(p.draws, grid.block() % p.item_blocks * kItems + threadIdx.x / kWarp);
  const Index end = p.slices.end(slice), mine = item.row < p.in.rows ? end : 0;
  const std::uint64_t seed = *p.draws.seed;
  const int lane = threadIdx.x % kWarp, kind = p.in.activation.kind;

  T centre[4][Outputs] = {}, spread[4][Outputs] = {};
  for (Index first = p.slices.begin(slice); first < end; first += kTileUnits) {
    tile.fill(p.weights, top, first, end);
    __syncthreads();  // the tile is full
    WG_ROLLED
    for (int j = lane * N; j < kTileUnits && first + j < mine; j += kWarp * N) {
      const int count = items_before(end, first + j, N);
      const Pack<T> mu = load<N>(p.in.mean, item.row, first + j, count);
      const Pack<T> v = load<N>(p.in.var, item.row, first + j, count);
      WG_FOR(u, N) {
        const Four<T> noise = item.normals<T>(p.draws, seed, first + j + u);
        const T sigma = sqrt(v[u]);
        T phi[4];
        WG_FOR(k, 4) {
          const T y = mu[u] + sigma * noise.at[k];
          phi[k] = kind == kRelu ? Relu::apply(y, T(0))
                                 : apply_any(kind, y, T(p.in.activation.parameter));
        }
        const UnitWeights<T, Outputs> w = tile.unit(j / N, u);
        WG_FOR(k, 4) WG_FOR(i, Outputs) {
          centre[k][i] += phi[k] * w.mean[i];
          spread[k][i] += phi[k] * phi[k] * w.variance[i];
        }
      }
    }
    __syncthreads();  // the tile is free
  }

  if (item.row >= p.in.rows) return;
  WG_ROLLED
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    WG_FOR(k, 4) WG_FOR(i, Outputs) {
      centre[k][i] += __shfl_xor_sync(kAllLanes, centre[k][i], gap);
      spread[k][i] += __shfl_xor_sync(kAllLanes, spread[k][i], gap);
    }
  }
  if (lane != 0) return;
  WG_FOR(k, 4) WG_FOR(i, Outputs) {
    const Index draw = 4 * item.group + k, at = (item.row * p.draws.count + draw) * q + top + i;
    if (draw >= p.draws.count || top + i >= q) continue;
    p.centre.of(slice)[at] = centre[k][i], p.spread.of(slice)[at] = spread[k][i];
  }
}

}  // namespace

template <class T>
void Kernels<T>::standard_normal(Index rows, Index units, const Draws& draws, T* out) const {
  const Index blocks = ceil_div(rows * ceil_div(draws.count, 4) * units, kThreads);
  launch(queue, standard_normal_kernel<T>, blocks, kThreads, rows, units, draws, out);
}

template <class T>
void Kernels<T>::conditional_moments(const Hidden<T>& in, const Weights<T>& weights,
                                     const Draws& draws, Pair<T> out) const {
  const Index q = weights.outputs, size = in.rows * draws.count * q;
  const Slices slices{in.units, kSliceUnits, ceil_div(in.units, kSliceUnits)};
  const Problem<T> p{in,
                     weights,
                     draws,
                     ceil_div(in.rows * ceil_div(draws.count, 4), kItems),
                     slices,
                     {queue, out.first, slices.count, size},
                     {queue, out.second, slices.count, size}};
  with_capacity<2, kMostOutputs>(smaller<Index>(q, kMostOutputs), [&](auto capacity) {
    launch(queue, conditional_moments_kernel<T, capacity()>,
           p.item_blocks * slices.count * ceil_div(q, capacity()), kThreads, p);
  });
  p.centre.finish(queue);
  p.spread.finish(queue);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
