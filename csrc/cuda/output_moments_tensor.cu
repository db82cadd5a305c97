// output_moments on tensor cores, for `suits_tensor_cores`. With weights N(a, b^2), each result is
// a sum over the units of a moment times a term:
//   Var[phi] a_i a_k  (55 terms)     E[phi^2] b_i^2  (10)     E[phi] a_i  (10)
// So the forward pass is one matrix product, and the backward pass two. The terms come in tiles of
// eight, padded with zeros.
//
// Forward: a warp owns 16 rows of one slice of the units. The block makes the terms of 32 units at
// a time, in shared memory.
//
// Backward: a warp owns 16 units down one slice of the rows, with their terms and the terms'
// gradients in registers. A first kernel lays the results' gradients out as right factors, and the
// block copies those of 16 rows at a time to shared memory.
#include "cuda/output_moments.h"
#include "cuda/tensor_cores.h"

#ifndef AHEAD_F
#define AHEAD_F 128
#endif
#ifndef AHEAD_B
#define AHEAD_B 48
#endif
#ifndef RESF
#define RESF 2
#endif
#ifndef FEWER
#define FEWER 4
#endif

namespace wg::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp, kOutputs = 10, kPairs = 55;

// The terms' tiles: those of Var[phi], then from kSecond of E[phi^2], then from kMean of E[phi].
constexpr int kSecond = 7, kMean = 9, kTiles = 11;
// The results' tiles: those of Q, whose diagonal comes first, then from kM those of M.
constexpr int kM = 7, kResults = 9;

WG_INLINE constexpr int result_of(int tile) {
  return tile < kSecond ? tile : tile < kMean ? tile - kSecond : tile - kMean + kM;
}

// Pair number c is output c mod 10, and the one c / 10 places after it, going round.
struct OutputPair {
  int high, low;
  WG_DEVICE explicit OutputPair(int c) {
    const int i = c % kOutputs, k = (i + c / kOutputs) % kOutputs;
    high = i < k ? k : i, low = smaller(i, k);
  }
};

// The weights of some units in shared memory. Each term is the product of two of these rows.
template <int Units>
struct Factors {
  static constexpr int kStd = kOutputs, kOne = 2 * kOutputs, kZero = kOne + 1;
  static constexpr int kPacks = Units / 4, kItems = (kZero + 1) * kPacks;
  alignas(16) float rows[kZero + 1][Units + (Units == 32 ? 16 : 8)];

  // Pack number `item`, for the units from `first` on.
  static WG_DEVICE Pack<float> fetch(const Weights<float>& w, int item, Index first, Index end) {
    const int row = item / kPacks, i = row % kOutputs;
    const Index unit = first + item % kPacks * 4;
    if (row == kOne) return {1, 1, 1, 1};
    return load<4>(row < kStd ? w.mean : w.std, i, unit,
                   row < kOne && i < w.outputs && unit < end ? 4 : 0);
  }
  WG_DEVICE void put(int item, const Pack<float>& pack) {
    *reinterpret_cast<Pack<float>*>(&rows[item / kPacks][item % kPacks * 4]) = pack;
  }

  // Term number c of a tile, for N units from j on.
  template <int N>
  WG_DEVICE Pack<float, N> terms(int tile, int c, int j) const {
    int first, second;
    if (tile < kSecond) {
      const OutputPair pair(8 * tile + c);
      first = 8 * tile + c < kPairs ? pair.high : kZero, second = pair.low;
    } else {
      const int i = (tile - kSecond) % 2 * 8 + c;
      first = i >= kOutputs ? kZero : tile < kMean ? kStd + i : i;
      second = tile < kMean ? first : kOne;
    }
    auto product = *reinterpret_cast<const Pack<float, N>*>(&rows[first][j]);
    const auto other = *reinterpret_cast<const Pack<float, N>*>(&rows[second][j]);
    WG_FOR(u, N) product[u] *= other[u];
    return product;
  }
};

// The moment that the terms of a tile multiply.
WG_DEVICE float moment_for(int tile, const Spread<float>& m) {
  return tile < kSecond ? m.variance : tile < kMean ? m.second() : m.mean;
}

// Calls f(tile, product) with two left factors of moments times right(0, tile) and right(1, tile).
template <class GetRight, class F>
WG_DEVICE void multiply_moments(const Spread<float> (&m)[2][4], GetRight right, F f) {
  Left left[2];
  WG_FOR(tile, kTiles) {
    if (tile == 0 || tile == kSecond || tile == kMean)
      WG_FOR(half, 2) WG_FOR(i, 4) left[half].set(i, moment_for(tile, m[half][i]));
    TileSum product;
    WG_FOR(half, 2) product.add(left[half], right(half, tile));
    f(tile, product);
  }
}

constexpr int kBlockRows = 16 * kWarps, kStageUnits = 32;

// Lane 4 g + t takes units 4 t to 4 t + 3 of each 16, two in each half.
struct TermStage {
  static constexpr int kSteps = kStageUnits / 16;
  Factors<kStageUnits> factors;
  Right terms[kSteps][2][kTiles][kWarp];  // [step][half][tile][lane]

  WG_DEVICE void make_terms() {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, step = warp % kSteps;
    WG_ROLLED
    for (int tile = warp / kSteps; tile < kTiles; tile += kWarps / kSteps) {
      const Pack<float> four = factors.terms<4>(tile, lane / 4, 16 * step + lane % 4 * 4);
      WG_FOR(half, 2) {
        Right right;
        WG_FOR(i, 2) right.set(i, four[2 * half + i]);
        terms[step][half][tile][lane] = right;
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, RESF)
    output_moments_tensor_kernel(Grid grid, OutputProblem<T> p) {
  using Weights = Factors<kStageUnits>;
  auto& stage = shared<TermStage>();
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const auto& block = BlockPlace::of(grid, p.slices, ceil_div(p.in.rows, kBlockRows), kBlockRows);
  const auto row = [&](int r) { return block.first + threadIdx.x / kWarp * 16 + g + 8 * r; };
  const int length = int(block.end - block.begin);
  const auto reader_of = [&](int r) {  // rows past the last repeat it
    return Reader<T, 4, true>(p.in, smaller(row(r), p.in.rows - 1), block.begin + 4 * t,
                              4 * t < length ? 4 : 0);
  };

  TileSum sums[kResults];
  Reader<T, 4, true> readers[2] = {reader_of(0), reader_of(1)};
  for (int first = 0; first < length; first += kStageUnits) {
    if (AHEAD_F && first % 128 == 0 && first + AHEAD_F + 32 * t < length)
      WG_FOR(r, 2) readers[r].prefetch(p.in, 0, AHEAD_F + 28 * t);
    if (threadIdx.x < Weights::kItems)
      stage.factors.put(threadIdx.x, Weights::fetch(p.weights, threadIdx.x, block.begin + first, block.end));
    __syncthreads();  // the factors are there, and the terms are free
    stage.make_terms();
    __syncthreads();  // the terms are there, and the factors are free
    WG_ROLLED
    for (int step = 0; step < TermStage::kSteps; ++step) {
      Spread<T> m[2][4];
      WG_FOR(r, 2) {
        Spread<T> of_row[4];
        moments(p.in, readers[r], of_row);
        readers[r].move(p.in, 0, 16, first + 16 * step + 16 + 4 * t < length ? 4 : 0);
        WG_FOR(u, 4) m[u / 2][u % 2 * 2 + r] = of_row[u];
      }
      multiply_moments(
          m, [&](int half, int tile) { return stage.terms[step][half][tile][lane]; },
          [&](int tile, const TileSum& product) { sums[result_of(tile)] += product; });
    }
  }

  WG_FOR(r, 2) {
    if (row(r) >= p.in.rows) return;
    const RowWriter<T> write(p, block.slice, row(r));
    WG_FOR(tile, kM) WG_FOR(i, 2) {
      const int c = 8 * tile + 2 * t + i;
      const OutputPair pair(c);
      const T sum = sums[tile].at[2 * r + i];
      if (tile < 2 && c < kOutputs)
        write.output(c, sums[kM + tile % 2].at[2 * r + i], sum);
      else if (c < kPairs && !p.diagonal)
        write.covariance(pair.high, pair.low, sum);
    }
  }
}

constexpr int kBlockUnits = 16 * kWarps, kStageRows = 16;

// The gradients of the results of 16 rows, 8 in each half. In both products, lane 4 g + t meets the
// moments of rows 2 t and 2 t + 1.
struct ResultGradients {
  Right over_results[2][kResults][kWarp];  // for a sum over a tile's results, with row g
  Right over_rows[2][kResults][kWarp];     // for a sum over the rows, with result g
};

template <class T>
__global__ void __launch_bounds__(kResults* kWarp)
    result_gradients_kernel(Grid grid, GradientProblem<T> p, ResultGradients* out) {
  const int tile = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const auto gradient = [&](int r, int column) {
    const Index row = 8 * grid.block() + r;
    const int c = 8 * tile + column;
    if (row >= p.in.rows || c == kPairs) return T(0);
    if (tile >= kM) return p.by_M_column(c - 8 * kM)[row];
    const OutputPair pair(c);
    return p.G_column(pair.high, pair.low)[row] * (c < kOutputs ? T(0.5) : T(1));
  };
  Right over_results, over_rows;
  WG_FOR(i, 2)
  over_results.set(i, gradient(g, t + 4 * i)),
      over_rows.set(i, gradient(2 * t + i, g));
  out[grid.block() / 2].over_results[grid.block() % 2][tile][lane] = over_results;
  out[grid.block() / 2].over_rows[grid.block() % 2][tile][lane] = over_rows;
}

union GradientStages {
  struct {
    ResultGradients stages[2];
    Factors<kBlockUnits> factors;
  } first;
  float by_terms[8 * kTiles][kBlockUnits + 4];  // at the end

  WG_DEVICE void start_filling(int stage, const ResultGradients* from) {
    for (int at = threadIdx.x; at < int(sizeof *from / sizeof(Right)); at += kThreads)
      start_copy(reinterpret_cast<Right*>(first.stages + stage) + at,
                 reinterpret_cast<const Right*>(from) + at);
  }

  // From the gradients of a unit's terms to those of its weights.
  WG_DEVICE void pull_back(const GradientProblem<float>& p, Index slice, Index first_unit) const {
    const int j = threadIdx.x % kBlockUnits, q = int(p.weights.outputs);
    const Index unit = first_unit + j;
    if (unit >= p.in.units) return;
    const bool of_std = threadIdx.x >= kBlockUnits;
    const Parts<float>& by_weight = of_std ? p.by_std : p.by_mean;
    if (!by_weight.data) return;
    float w[kOutputs], by[kOutputs];
    WG_FOR(i, kOutputs) w[i] = i < q ? (of_std ? p.weights.std : p.weights.mean)(i, unit) : 0;
    if (of_std) {
      WG_FOR(i, kOutputs) by[i] = 2 * w[i] * by_terms[8 * kSecond + i][j];
    } else {
      WG_FOR(i, kOutputs) by[i] = by_terms[8 * kMean + i][j];
      WG_FOR(c, kPairs) {
        const OutputPair pair(c);
        by[pair.high] += by_terms[c][j] * w[pair.low];
        by[pair.low] += by_terms[c][j] * w[pair.high];
      }
    }
    WG_FOR(i, kOutputs) {
      if (i < q) by_weight.of(slice)[i * p.in.units + unit] = by[i];
    }
  }
};

// Lane 4 g + t takes the warp's units 2 g and 2 g + 1, as rows g and g + 8 of the products.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    output_moments_backward_tensor_kernel(Grid grid, GradientProblem<T> p,
                                          const ResultGradients* by_results) {
  auto& room = shared<GradientStages>();
  const int lane = threadIdx.x % kWarp, t = lane % 4, j = threadIdx.x / 4 * 2;
  const auto& block = BlockPlace::of(grid, p.slices, p.unit_blocks, kBlockUnits);
  const Index begin = block.begin, unit = block.first + j;
  const int length = int(block.end - begin), count = unit < p.in.units ? 2 : 0;
  const int mine = count > 0 ? length - 2 * t : 0;  // of the rows from this lane's first on
  const auto reader_of = [&](int r) {
    return Reader<T, 2, true>(p.in, begin + 2 * t + r, unit, r < mine ? 2 : 0);
  };
  const auto start_filling = [&](int stage, int first) {
    room.start_filling(stage, by_results + (block.begin + first) / kStageRows);
  };
  start_filling(0, 0);
  Reader<T, 2, true> readers[2] = {reader_of(0), reader_of(1)};

  auto& factors = room.first.factors;
  WG_FOR(round, int(ceil_div(factors.kItems, kThreads))) {
    const int item = round * kThreads + threadIdx.x;
    if (item < factors.kItems)
      factors.put(item, factors.fetch(p.weights, item, block.first, p.in.units));
  }
  __syncthreads();  // the factors are there
  Left terms[kTiles];
  WG_FOR(tile, kTiles) WG_FOR(i, 2) {
    const Pack<T, 2> two = factors.template terms<2>(tile, t + 4 * i, j);
    WG_FOR(u, 2) terms[tile].set(2 * i + u, two[u]);
  }

  TileSum by_terms[kTiles];
  for (int first = 0, stage = 0; first < length; first += kStageRows, stage ^= 1) {
    finish_copies();
    __syncthreads();  // this stage is full, and the other is free
    if (first + kStageRows < length) start_filling(stage ^ 1, first + kStageRows);
    const ResultGradients& by_result = room.first.stages[stage];

    Spread<T> spreads[2][4];
    WG_FOR(half, 2) {
      TileSum by_variance, by_second, by_mean;
      WG_FOR(tile, kTiles) {
        TileSum& sum = tile < kSecond ? by_variance : tile < kMean ? by_second : by_mean;
        sum.add(terms[tile], by_result.over_results[half][result_of(tile)][lane]);
      }
      Pack<T> mu, v;
      WG_FOR(r, 2) WG_FOR(u, 2) {
        mu[2 * r + u] = readers[r].mean(p.in)[u], v[2 * r + u] = readers[r].var(p.in)[u];
      }
      const int top = first + 8 * half;
      WG_FOR(r, 2) {
        readers[r].move(p.in, 8, 0, top + 8 + r < mine ? 2 : 0);
        if (AHEAD_B && j % 32 == 0 && top + 8 + AHEAD_B + r < mine)
          readers[r].prefetch(p.in, AHEAD_B, 0);
      }
      Moments<T> m[4];
      moments<true>(p.in.activation, mu, v, m);
      const Index offset = (block.begin + top + 2 * t) * p.in.units + block.first + j;
      WG_FOR(r, 2) {
        MomentGradient<T, 2> by;
        WG_FOR(u, 2) {
          by.mean[u] = by_mean.at[2 * u + r], by.variance[u] = by_variance.at[2 * u + r];
          by.second[u] = by_second.at[2 * u + r];
          spreads[half][2 * r + u] = kept<Spread<T>>(m[2 * r + u]);
        }
        by.template store<true>({m[2 * r], m[2 * r + 1]}, Format::kReal, p.by_hidden,
                                offset + r * p.in.units, top + r < mine ? 2 : 0);
      }
    }
    multiply_moments(
        spreads,
        [&](int half, int tile) { return by_result.over_rows[half][result_of(tile)][lane]; },
        [&](int tile, const TileSum& product) { by_terms[tile] += product; });
  }

  __syncthreads();  // the stages are free
  WG_FOR(tile, kTiles) WG_FOR(i, 4) {
    room.by_terms[8 * tile + 2 * t + i % 2][j + i / 2] = by_terms[tile].at[i];
  }
  __syncthreads();  // the terms' gradients are there
  room.pull_back(p, block.slice, block.first);
}

}  // namespace

void output_moments_on_tensor_cores(const Queue& queue, const StoredHidden& in,
                                    const Weights<float>& weights, bool diagonal, Pair<float> out) {
  const Index blocks = ceil_div(in.rows, kBlockRows);
  // A block has four times the usual rows, so a quarter of the usual blocks write as many parts.
  const Slices slices = slices_of(queue, in.units, FEWER * blocks, kStageUnits, 1 << 14);
  const OutputProblem<float> p(queue, in, weights, diagonal, kBlockRows, slices, out);
  launch(queue, output_moments_tensor_kernel<float>, blocks * slices.count, kThreads, p);
  p.finish(queue);
}

void output_moments_backward_on_tensor_cores(const Queue& queue, const StoredHidden& in,
                                             const Weights<float>& weights,
                                             const OutputGradient<float>& by_out,
                                             StoredGradient by_hidden, Pair<float> by_weights) {
  const Index blocks = ceil_div(in.units, kBlockUnits), stages = ceil_div(in.rows, kStageRows);
  // Making the terms costs a block as much as some 50 rows do, so the slices are long.
  const Slices slices = slices_of(queue, in.rows, FEWER * blocks, 4 * kStageRows, 1 << 13);
  const GradientProblem<float> p(queue, in, weights, by_out, by_hidden, blocks, slices, by_weights);
  ResultGradients* by_results = scratch<ResultGradients>(queue, stages);
  launch(queue, result_gradients_kernel<float>, 2 * stages, kResults * kWarp, p, by_results);
  launch(queue, output_moments_backward_tensor_kernel<float>, blocks * slices.count, kThreads, p,
         by_results);
  p.finish(queue);
}

}  // namespace wg::cuda
