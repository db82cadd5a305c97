// Draws from the real network. An item is one example's group of four draws.
//
// standard_normal: a thread owns one unit of one item.
//
// conditional_moments: a warp owns one item, one slice of the units and up to ten outputs, and
// the block's eight warps share the weights. The slices depend on the width alone, so an
// example's result does not depend on the batch that it came in. With more than ten outputs, a
// thread first draws one unit of one item, for a group of items that stays in the L2 cache, and
// the warps read those.
#include "cuda/hidden.h"
#include "cuda/sums.h"
#include "cuda/weight_tile.h"
#include "math/philox.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = kTileUnits, kItems = kThreads / kWarp, kMostOutputs = 10;
constexpr Index kSliceUnits = 1 << 13, kDrawnPerBlock = 512;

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
static WG_DEVICE_CALL T apply_any(int kind, T y, Parameters<T> parameters) {
  return with_activation(kind, [=](auto phi) { return phi.apply(y, parameters); });
}

template <class T>
struct Problem {
  Hidden<T> in;
  Weights<T> weights;
  Draws draws;
  Index first_item, items;  // this launch's
  Slices slices;
  Parts<T> centre, spread;
  Four<T>* drawn;  // [items, units]
};

// One unit's activation in each of an item's draws.
template <class T>
WG_DEVICE Four<T> draw_unit(const Problem<T>& p, const Item& item, std::uint64_t seed, Index unit,
                            T mu, T v) {
  const Four<T> noise = item.normals<T>(p.draws, seed, unit);
  const T sigma = sqrt(v);
  const Activation& activation = p.in.activation;
  Four<T> phi;
  WG_FOR(k, 4) {
    const T y = mu + sigma * noise.at[k];
    phi.at[k] = activation.kind == kRelu
                    ? Relu::apply(y, {})
                    : apply_any(activation.kind, y, activation.parameters.as<T>());
  }
  return phi;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) draw_units_kernel(Grid grid, Problem<T> p) {
  const Index i = grid.block() * kThreads + threadIdx.x, unit = i % p.in.units;
  if (i >= p.items * p.in.units) return;
  const Item item(p.draws, p.first_item + i / p.in.units);
  p.drawn[i] =
      draw_unit(p, item, *p.draws.seed, unit, p.in.mean(item.row, unit), p.in.var(item.row, unit));
}

template <class T, int Outputs, bool Drawn>
__global__ void __launch_bounds__(kThreads, 1) conditional_moments_kernel(Grid grid, Problem<T> p) {
  constexpr int N = kPack<T>;
  auto& tile = shared<WeightTile<T, Outputs>>();
  const Index item_blocks = ceil_div(p.items, kItems);
  const Index rest = grid.block() / item_blocks, slice = rest % p.slices.count;
  const Index q = p.weights.outputs, top = rest / p.slices.count * Outputs;
  const Index number = grid.block() % item_blocks * kItems + threadIdx.x / kWarp;
  const Item item(p.draws, p.first_item + number);
  const Index end = p.slices.end(slice), mine = number < p.items ? end : 0;
  const std::uint64_t seed = *p.draws.seed;
  const int lane = threadIdx.x % kWarp;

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
        Four<T> phi{};
        if constexpr (!Drawn)
          phi = draw_unit(p, item, seed, first + j + u, mu[u], v[u]);
        else if (u < count)
          phi = p.drawn[number * p.in.units + first + j + u];
        const UnitWeights<T, Outputs> w = tile.unit(j / N, u);
        WG_FOR(k, 4) WG_FOR(i, Outputs) {
          centre[k][i] += phi.at[k] * w.mean[i];
          spread[k][i] += phi.at[k] * phi.at[k] * w.variance[i];
        }
      }
    }
    __syncthreads();  // the tile is free
  }

  if (number >= p.items) return;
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
  const Index items = in.rows * ceil_div(draws.count, 4);
  const Parts<T> centre(queue, out.first, slices.count, size),
      spread(queue, out.second, slices.count, size);
  Problem<T> p{in, weights, draws, 0, items, slices, centre, spread, nullptr};
  const auto contract = [&](auto kernel, Index capacity) {
    launch(queue, kernel, ceil_div(p.items, kItems) * slices.count * ceil_div(q, capacity),
           kThreads, p);
  };
  const bool few = with_capacity<2, kMostOutputs>(q, [&](auto capacity) {
    contract(conditional_moments_kernel<T, capacity(), false>, capacity());
  });
  if (!few) {
    // On a GPU the draws of a group take 16 MB in float32, unless one block's items need more.
    const Index fitting = queue.wanted_blocks * kDrawnPerBlock / std::max<Index>(in.units, 1);
    const Index group = std::max<Index>(fitting / kItems, 1) * kItems;
    p.drawn = scratch<Four<T>>(queue, smaller(group, items) * in.units);
    for (; p.first_item < items; p.first_item += group) {
      p.items = smaller(group, items - p.first_item);
      launch(queue, draw_units_kernel<T>, ceil_div(p.items * in.units, kThreads), kThreads, p);
      contract(conditional_moments_kernel<T, kMostOutputs, true>, kMostOutputs);
    }
  }
  centre.finish(queue);
  spread.finish(queue);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
