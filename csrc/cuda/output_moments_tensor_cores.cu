// output_moments as matrix products on the tensor cores, for five to ten outputs of dense relu.
//
// A unit with weights N(a, b^2) has a row in a table: the products a_i a_k, the a_i, and the b_i^2.
// M and Q are the units' Var[phi], E[phi] and E[phi^2] times those three parts of the table.
//
// Forward: a block owns some rows of one slice of the units, and each of its warps a few of those
// rows. The block makes the table in shared memory, 32 units at a time.
//
// Backward: a warp owns 16 units down a slice of the rows, with their table and its gradient in
// registers. The block keeps the gradients of M and Q for 16 rows in shared memory.
#include "cuda/output_moments.h"
#include "cuda/tensor_cores.h"
#include "cuda/triangle.h"

#ifndef FW
#define FW 8
#endif
#ifndef FR
#define FR 2
#endif
#ifndef FB
#define FB 1
#endif
#ifndef FS
#define FS 8
#endif
#ifndef BW
#define BW 8
#endif
#ifndef BB
#define BB 1
#endif
#ifndef FLY
#define FLY 0
#endif
#ifndef LEAST
#define LEAST 128
#endif

namespace wg::cuda {
namespace {

constexpr int kFewestOutputs = 5, kOutputs = 10, kFewestRows = LEAST;

// The table's columns come in tiles of 8. Q's diagonal is first among the pairs, so the b_i^2 add
// to the first two tiles of the results, and the results have two tiles fewer than the table.
constexpr int kPairs = kOutputs * (kOutputs + 1) / 2;
constexpr int kMeanTile = 7, kNoiseTile = 9, kTiles = 11, kResultTiles = kNoiseTile;
constexpr int kStep = 16;  // units going forward, and rows going back

WG_DEVICE int column_of_pair(int i, int k) {
  const int high = i < k ? k : i;
  return i == k ? i : kOutputs + high * (high - 1) / 2 + smaller(i, k);
}

WG_DEVICE Entry pair_at(int column) {
  if (column < kOutputs) return {column, column};
  const Entry below = entry_at(column - kOutputs, false);
  return {below.i + 1, below.k};
}

// Some units' weights in shared memory. Each column of the table is the product of two rows here.
template <int Units, int Padding>
class WeightRows {
  static constexpr int kOnes = 2 * kOutputs, kZeros = kOnes + 1, kAcross = Units / 4;
  Pack<float> rows_[kZeros + 1][kAcross + Padding];  // padded so that rows lie in different banks
  struct {
    std::uint8_t first, second;
  } factors_[8 * kTiles];

 public:
  static constexpr int kPacks = kOnes * kAcross;

  // The whole block must call it.
  template <int Threads>
  WG_DEVICE void prepare() {
    for (int column = threadIdx.x; column < 8 * kTiles; column += Threads) {
      const int mean = column - 8 * kMeanTile, noise = column - 8 * kNoiseTile;
      Entry rows{kZeros, kZeros};
      if (column < kPairs) rows = pair_at(column);
      if (0 <= mean && mean < kOutputs) rows = {mean, kOnes};
      if (0 <= noise && noise < kOutputs) rows = {kOutputs + noise, kOutputs + noise};
      factors_[column] = {std::uint8_t(rows.i), std::uint8_t(rows.k)};
    }
    if (threadIdx.x >= kAcross) return;
    rows_[kOnes][threadIdx.x] = {1, 1, 1, 1}, rows_[kZeros][threadIdx.x] = {};
  }

  // Weights past the last unit or output are zero.
  static WG_DEVICE Pack<float> fetch(const Weights<float>& weights, int pack, Index first_unit,
                                     Index end) {
    const int row = pack / kAcross, output = row % kOutputs;
    const Index unit = first_unit + pack % kAcross * 4;
    const int count = pack < kPacks && output < weights.outputs ? items_before(end, unit, 4) : 0;
    return load<4>(row < kOutputs ? weights.mean : weights.std, output, unit, count);
  }
  WG_DEVICE void set(int pack, const Pack<float>& values) {
    if (pack < kPacks) rows_[pack / kAcross][pack % kAcross] = values;
  }

  WG_DEVICE float mean(int i, int unit) const { return rows_[i][unit / 4][unit % 4]; }
  WG_DEVICE float std(int i, int unit) const { return mean(kOutputs + i, unit); }
  WG_DEVICE float entry(int column, int unit) const {
    return mean(factors_[column].first, unit) * mean(factors_[column].second, unit);
  }
  WG_DEVICE Pack<float> entries(int column, int pack) const {
    Pack<float> product = rows_[factors_[column].first][pack];
    const Pack<float> other = rows_[factors_[column].second][pack];
    WG_FOR(u, 4) product[u] *= other[u];
    return product;
  }
};

// The three moments, as the left factors of the table's three parts.
struct HiddenFactors {
  LeftFactor variance, mean, second;

  HiddenFactors() = default;
  template <class F>
  WG_DEVICE explicit HiddenFactors(F spread)
      : variance([&](int i, int k) { return spread(i, k).variance; }),
        mean([&](int i, int k) { return spread(i, k).mean; }),
        second([&](int i, int k) { return spread(i, k).second(); }) {}

  WG_DEVICE const LeftFactor& of_tile(int tile) const {
    return tile < kMeanTile ? variance : tile < kNoiseTile ? mean : second;
  }
};

constexpr int kForwardThreads = FW * kWarp, kLaneRows = 2 * FR, kStageSteps = 2;
constexpr int kBlockRows = kForwardThreads / 4 * kLaneRows, kStageUnits = kStageSteps * kStep;

struct ForwardStage {
  WeightRows<kStageUnits, 4> weights;
  RightFactors<kStageSteps * kTiles> table;
};

template <class T, Input Kind>
__global__ void __launch_bounds__(kForwardThreads, FB)
    output_moments_tensor_kernel(Grid grid, OutputProblem<T> p) {
  auto& [weights, table] = shared<ForwardStage>();
  weights.template prepare<kForwardThreads>();
  const auto& block = BlockPlace::of(grid, p.slices, ceil_div(p.in.rows, kBlockRows), kBlockRows);
  const Lane lane;
  const auto first_row = [&] { return block.first + threadIdx.x / 4 * kLaneRows; };
  const int rows = items_before(p.in.rows, first_row(), kLaneRows);
  const int length = int(block.end - block.begin), unit = 4 * lane.member;

  constexpr int kFetched = ceil_div(decltype(ForwardStage::weights)::kPacks, kForwardThreads);
  Pack<T> fetched[kFetched];
  const auto fetch = [&](int first) {
    WG_FOR(n, kFetched) {
      const int pack = threadIdx.x + n * kForwardThreads;
      fetched[n] = weights.fetch(p.weights, pack, block.begin + first, block.end);
    }
  };
  fetch(0);
  DenseReader<4, Kind, kLaneRows> reader(p.in, first_row(), block.begin + unit,
                                         unit < length ? rows : 0);
  T sums[kLaneRows / 2][kResultTiles][4] = {};
  for (int first = 0; first < length; first += kStageUnits) {
    WG_FOR(n, kFetched) weights.set(threadIdx.x + n * kForwardThreads, fetched[n]);
    __syncthreads();  // the weights are there, and the table is free
    fetch(first + kStageUnits);
    WG_FOR(n, ceil_div(table.kPacks, kForwardThreads)) {
      const int pack = threadIdx.x + n * kForwardThreads, step = pack / kWarp % kStageSteps;
      const int column = pack / (kWarp * kStageSteps) * 8 + lane.group;
      if (pack < table.kPacks) table.set(pack, weights.entries(column, 4 * step + lane.member));
    }
    __syncthreads();  // the table is there, and the weights are free

    WG_FOR(step, kStageSteps) {
      Pack<T> mu[kLaneRows], v[kLaneRows];
      WG_FOR(r, kLaneRows) mu[r] = reader.mean(p.in, r), v[r] = reader.var(p.in, r);
      reader.move(p.in, 0, kStep, first + (step + 1) * kStep + unit < length ? rows : 0);
      Spread<T> m[kLaneRows][4];
      WG_FOR(r, kLaneRows) moments<Kind>(p.in.activation, mu[r], v[r], m[r]);
      HiddenFactors hidden[kLaneRows / 2];
      WG_FOR(n, kLaneRows / 2)
      hidden[n] = HiddenFactors([&](int r, int u) { return m[2 * n + r][u]; });
      WG_FOR(tile, kTiles) {
        const Split right = table.get(tile * kStageSteps + step, lane);
        WG_FOR(n, kLaneRows / 2) {
          hidden[n].of_tile(tile).add_product(right, sums[n][tile % kResultTiles]);
        }
      }
    }
  }

  WG_FOR(tile, kResultTiles) WG_FOR(e, 2) {
    const int column = 8 * tile + 2 * lane.member + e;
    const Entry pair = pair_at(smaller(column, kPairs));
    WG_FOR(r, kLaneRows) {
      if (r >= rows) continue;
      const RowWriter<T> write(p, block.slice, first_row() + r);
      const auto sum = [&](int of_tile) { return sums[r / 2][of_tile][r % 2 * 2 + e]; };
      if (tile < 2 && column < kOutputs)
        write.output(column, sum(kMeanTile + tile % 2), sum(tile));
      else if (tile < kMeanTile && !p.diagonal)
        write.covariance(pair.i, pair.k, sum(tile));
    }
  }
}

constexpr int kBackwardThreads = BW * kWarp, kWarpUnits = 16;
constexpr int kBlockUnits = kBackwardThreads / kWarp * kWarpUnits;

// The gradients of 16 rows' results, twice: for the product that sums over the table's columns,
// and then for the one that sums over the rows.
using Incoming = RightFactors<2 * kResultTiles, FLY>;

// A thread owns one pack.
template <class T>
__global__ void __launch_bounds__(kWarp)
    arrange_gradients_kernel(Grid grid, GradientProblem<T> p, Incoming* steps) {
  const Lane lane;
  const int factor = grid.block() % (2 * kResultTiles), left = factor % kResultTiles * 8;
  const Index top = grid.block() / (2 * kResultTiles) * kStep;
  const auto gradient = [&](int row, int column) {
    if (top + row >= p.in.rows) return T(0);
    if (column >= 8 * kMeanTile) return p.grad_M_column(column - 8 * kMeanTile)[top + row];
    const Entry pair = pair_at(column);
    return p.G_column(pair.i, pair.k)[top + row] * T(pair.i == pair.k ? 0.5 : 1);
  };
  Pack<T> pack;
  WG_FOR(u, 4) {
    pack[u] = factor < kResultTiles ? gradient(lane.group / 2 * 4 + u / 2 * 2 + lane.group % 2,
                                               left + lane.member + u % 2 * 4)
                                    : gradient(4 * lane.member + u, left + lane.group);
  }
  steps[top / kStep].set(factor * kWarp + lane.index, pack);
}

union BackwardStage {
  Incoming incoming[2];
  float grad_table[kBlockUnits / 2][8 * kTiles + 1];  // for every other unit
};

template <class T, Input Kind>
__global__ void __launch_bounds__(kBackwardThreads, BB)
    output_moments_backward_tensor_kernel(Grid grid, GradientProblem<T> p, const Incoming* steps) {
  auto& stage = shared<BackwardStage>();
  auto& weights = shared<WeightRows<kBlockUnits, 2>>();
  weights.template prepare<kBackwardThreads>();
  const auto& block = BlockPlace::of(grid, p.slices, p.unit_blocks, kBlockUnits);
  const Lane lane;
  const int unit = threadIdx.x / 4 * 2, row = 4 * lane.member;
  const int length = int(block.end - block.begin);
  const int mine = block.first + unit < p.in.units ? length - row : 0;
  DenseReader<2, Kind, 4> reader(p.in, block.begin + row, block.first + unit, mine);
  Index offset = (block.begin + row) * p.in.units + block.first + unit;

  steps += block.begin / kStep;
  stage.incoming[0].template start_copy<kBackwardThreads>(*steps);
  WG_FOR(n, ceil_div(weights.kPacks, kBackwardThreads)) {
    const int pack = threadIdx.x + n * kBackwardThreads;
    weights.set(pack, weights.fetch(p.weights, pack, block.first, p.in.units));
  }
  __syncthreads();  // the weights are there
  Split table[kTiles];
  WG_FOR(tile, kTiles) {
    Pack<T> entries;
    WG_FOR(e, 4) entries[e] = weights.entry(8 * tile + lane.member + e / 2 * 4, unit + e % 2);
    table[tile] = Split::of(entries);
  }

  T grad_table[kTiles][4] = {};
  for (int first = 0; first < length; first += kStep) {
    const int turn = first / kStep % 2;
    const Incoming& incoming = stage.incoming[turn];
    finish_copies();
    __syncthreads();  // these rows' gradients are there, and the last rows' are free
    if (first + kStep < length)
      stage.incoming[1 - turn].template start_copy<kBackwardThreads>(*++steps);

    Pack<T, 2> mu[4], v[4];
    WG_FOR(r, 4) mu[r] = reader.mean(p.in, r), v[r] = reader.var(p.in, r);
    reader.move(p.in, kStep, 0, mine - first - kStep);

    MomentGradient<T, 2> grad[4];
    const auto sum_tiles = [&](int begin, int end, Pack<T, 2> MomentGradient<T, 2>::* moment) {
      T small[2][4] = {}, large[2][4] = {};
      WG_FOR(n, end - begin) {
        const Split right = incoming.get((begin + n) % kResultTiles, lane);
        WG_FOR(half, 2) {
          add_small_terms(small[half], table[begin + n], right, half);
          add_large_term(large[half], table[begin + n], right, half);
        }
      }
      WG_FOR(r, 4) WG_FOR(u, 2) {
        (grad[r].*moment)[u] = small[r / 2][2 * u + r % 2] + large[r / 2][2 * u + r % 2];
      }
    };
    sum_tiles(kNoiseTile, kTiles, &MomentGradient<T, 2>::second);
    sum_tiles(0, kMeanTile, &MomentGradient<T, 2>::variance);
    sum_tiles(kMeanTile, kNoiseTile, &MomentGradient<T, 2>::mean);

    Moments<T> m[4][2];
    WG_FOR(r, 4) {
      moments<Kind>(p.in.activation, mu[r], v[r], m[r]);
      grad[r].template store<Kind>(m[r], p.in.format, p.grad_hidden, offset + r * p.in.units,
                                   mine - first - r);
    }
    offset += kStep * p.in.units;

    const HiddenFactors hidden([&](int u, int r) { return kept<Spread<T>>(m[r][u]); });
    WG_FOR(tile, kResultTiles) {
      const Split right = incoming.get(kResultTiles + tile, lane);
      hidden.of_tile(tile).add_product(right, grad_table[tile]);
      if (tile < 2) hidden.second.add_product(right, grad_table[kNoiseTile + tile % 2]);
    }
  }

  // The four members of a group pool each unit's sums, and share out its outputs.
  auto& sums = stage.grad_table[threadIdx.x / 4];
  WG_FOR(u, 2) {
    __syncthreads();  // the stage is free
    WG_FOR(tile, kTiles) WG_FOR(e, 2) {
      sums[8 * tile + 2 * lane.member + e] = grad_table[tile][2 * u + e];
    }
    __syncthreads();  // the sums are there
    if (block.first + unit >= p.in.units) continue;
    for (int i = lane.member; i < p.weights.outputs; i += 4) {
      T grad_a = sums[8 * kMeanTile + i];
      WG_FOR(k, kOutputs) {
        grad_a += T(k == i ? 2 : 1) * sums[column_of_pair(i, k)] * weights.mean(k, unit + u);
      }
      const T grad_b = 2 * sums[8 * kNoiseTile + i] * weights.std(i, unit + u);
      const Index at = i * p.in.units + block.first + unit + u;
      if (p.grad_mean.data) p.grad_mean.of(block.slice)[at] = grad_a;
      if (p.grad_std.data) p.grad_std.of(block.slice)[at] = grad_b;
    }
  }
}

// Calls f with the kind of input, if these kernels are the faster ones for it.
template <class F>
bool if_suited(const StoredHidden& in, const Weights<float>& weights, F f) {
  return kFewestOutputs <= weights.outputs && weights.outputs <= kOutputs &&
         in.rows >= kFewestRows && has_fast_tf32(arrange_gradients_kernel<float>) &&
         with_dense_input<float>(in, f);
}

}  // namespace

bool output_moments_on_tensor_cores(const Queue& queue, const StoredHidden& in,
                                    const Weights<float>& weights, bool diagonal, Pair<float> out) {
  return if_suited(in, weights, [&](auto kind) {
    const Index blocks = ceil_div(in.rows, kBlockRows);
    // A block is large and so is its part of the results, so fewer than usual must do.
    const Slices slices = slices_of(queue, in.units, FS * blocks, kStageUnits, 1 << 14);
    const OutputProblem<float> p(queue, in, weights, diagonal, kBlockRows, slices, out);
    launch(queue, output_moments_tensor_kernel<float, kind()>, blocks * slices.count,
           kForwardThreads, p);
    p.finish(queue);
  });
}

bool output_gradients_on_tensor_cores(const Queue& queue, const StoredHidden& in,
                                      const Weights<float>& weights,
                                      const OutputGradient<float>& grad_out,
                                      StoredGradient grad_hidden, Pair<float> grad_weights) {
  return if_suited(in, weights, [&](auto kind) {
    const Index blocks = ceil_div(in.units, kBlockUnits);
    const Slices slices = slices_of(queue, in.rows, 4 * blocks, 4 * kStep, 1 << 14);
    const GradientProblem<float> p(queue, in, weights, grad_out, grad_hidden, blocks, slices,
                                   grad_weights);
    const Index count = ceil_div(in.rows, kStep);
    Incoming* steps = scratch<Incoming>(queue, count);
    launch(queue, arrange_gradients_kernel<float>, count * 2 * kResultTiles, kWarp, p, steps);
    launch(queue, output_moments_backward_tensor_kernel<float, kind()>, blocks * slices.count,
           kBackwardThreads, p, steps);
    p.finish(queue);
  });
}

}  // namespace wg::cuda
