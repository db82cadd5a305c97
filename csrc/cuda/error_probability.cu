// Two classes: a thread owns an example, and walks its one point in float64.
//
// More classes: a block of one warp owns an example at a time. Its first lane orders and
// factorises the margins, unless a library has, and then the lanes are lattice points. The
// workspace is in shared memory if it fits, and otherwise in global memory.
#include "cuda/sums.h"
#include "math/orthant.h"

namespace wg::cuda {
namespace {

constexpr int kBinaryThreads = 128;

template <class T>
struct Problem {
  Classification<T> in;
  T* out;
  Pair<T> slopes;
};

// One example's arrays, for a team of lanes that walk in the type V.
template <class V>
struct Workspace {
  Margins margins;
  double* by_values;  // the gradients of the means, then of the factor
  std::uint32_t* shift;
  Step<V>* steps;  // this lane's
};

template <int Lanes>
WG_DEVICE void wait_for_team() {
  if constexpr (Lanes > 1) __syncthreads();
}

template <int Lanes, class V>
WG_DEVICE V highest(V x) {
  for (int gap = Lanes / 2; gap > 0; gap /= 2) x = at_least(x, __shfl_xor_sync(kAllLanes, x, gap));
  return x;
}

// Every lane gets the same tally. The first also sums the points' gradients in `by_values`.
template <int Lanes, class T, class V>
WG_DEVICE Tally integrate(const Problem<T>& p, const Workspace<V>& w, int lane) {
  const Index count = w.margins.count, size = count + lower(count, 0);
  const bool keeper = p.slopes.first && lane == 0;
  for (Index i = 0; keeper && i < size; ++i) w.by_values[i] = 0;
  const auto add = [&](Index i, V gradient) {
    const V total = sum_lanes(gradient, Lanes);
    if (keeper) w.by_values[i] += total;
  };
  Tally tally;
  for (Index first = 0; first < p.in.points; first += Lanes) {
    const bool counted = first + lane < p.in.points;
    const V walked = walk(w.margins, w.steps, [&](Index i) {
      return std::uint32_t(first + lane) * std::uint32_t(p.in.steps[i]) + w.shift[i];
    });
    tally.misses -= sum_lanes(counted ? expm1(walked) : V(0), Lanes);
    const V log_weight = counted ? walked : V(-INFINITY);
    // The branches below must be the same in every lane, so a NaN stays out of the peak.
    const double peak = highest<Lanes>(log_weight == log_weight ? log_weight : V(0));
    if (peak == -INFINITY) continue;
    if (peak > tally.peak) {
      const double shrink = exp(tally.peak - peak);
      tally.scaled *= shrink, tally.peak = peak;
      for (Index i = 0; keeper && first > 0 && i < size; ++i) w.by_values[i] *= shrink;
    }
    const V weight = exp(log_weight - V(tally.peak));
    tally.scaled += sum_lanes(weight, Lanes);
    if (p.slopes.first) {
      walk_back(w.margins, w.steps, weight, add, [&](Index i, V g) { add(count + i, g); });
    }
  }
  return tally;
}

template <int Lanes, class T, class V>
WG_DEVICE void run_example(const Problem<T>& p, Workspace<V> w, Index row, int lane) {
  const Index count = w.margins.count, q = count + 1, y = p.in.target[row];
  int valid = lane == 0 && w.margins.prepare(p.in.M + row * q, p.in.Q + row * q * q, y);
  for (Index i = 4 * lane; i + 1 < count; i += 4 * Lanes)
    lattice_shifts(*p.in.seed, p.in.first_example + row, i, count, w.shift);
  if constexpr (Lanes > 1) valid = __shfl_sync(kAllLanes, valid, 0);
  wait_for_team<Lanes>();  // the margins are ready
  const Tally tally = valid ? integrate<Lanes>(p, w, lane) : Tally{};
  wait_for_team<Lanes>();  // no lane but the first needs them now
  if (lane == 0) p.out[row] = valid ? T(tally.result(p.in.points, p.in.log_correct)) : T(NAN);
  if (!p.slopes.first) return;
  T *by_M = p.slopes.first + row * q, *by_Q = p.slopes.second + row * q * q;
  if (!valid) {
    for (Index i = lane; i < q; i += Lanes) by_M[i] = T(NAN);
    for (Index i = lane; i < q * q; i += Lanes) by_Q[i] = T(NAN);
  } else if (lane == 0) {
    const double scale = tally.gradient_scale(p.in.points, p.in.log_correct);
    for (Index i = 0; i < count + lower(count, 0); ++i) w.by_values[i] *= scale;
    w.margins.pull_back(w.by_values, w.by_values + count, y, by_M, by_Q);
  }
}

template <class T>
WG_DEVICE void run_factored(const Problem<T>& p, Workspace<T> w, Index row, int lane) {
  const Index count = w.margins.count, square = count * count;
  w.margins.adopt(p.in.M + row * count, p.in.Q + row * square, lane, kWarp);
  for (Index i = 4 * lane; i + 1 < count; i += 4 * kWarp)
    lattice_shifts(*p.in.seed, p.in.first_example + row, i, count, w.shift);
  __syncthreads();  // the margins are ready
  const Tally tally = integrate<kWarp>(p, w, lane);
  __syncthreads();  // the gradients are summed
  if (lane == 0) p.out[row] = T(tally.result(p.in.points, p.in.log_correct));
  if (!p.slopes.first) return;
  w.margins.hand_back(w.by_values, w.by_values + count,
                      tally.gradient_scale(p.in.points, p.in.log_correct),
                      p.slopes.first + row * count, p.slopes.second + row * square, lane, kWarp);
}

template <class T>
__global__ void __launch_bounds__(kBinaryThreads)
    error_probability_binary_kernel(Grid grid, Problem<T> p) {
  const Index row = grid.block() * kBinaryThreads + threadIdx.x;
  if (row >= p.in.rows) return;
  Index rival;
  double mean, factor, by_values[2];
  Step<double> step;
  run_example<1>(p, Workspace<double>{{1, &rival, &mean, &factor}, by_values, nullptr, &step}, row,
                 0);
}

// Where a warp's arrays start, in bytes.
template <class T>
struct Layout {
  Index count, lane_steps, values, by_values, rival, shift, bytes;

  explicit Layout(Index classes) : count(classes - 1) {
    const Index size = count + lower(count, 0);
    lane_steps = count | 1;  // an odd stride spreads the lanes over the banks
    values = kWarp * lane_steps * Index(sizeof(Step<T>));
    by_values = values + 8 * size;
    rival = by_values + 8 * size;
    shift = rival + 8 * count;
    bytes = ceil_div(shift + 4 * count, 16) * 16;
  }
  WG_DEVICE Workspace<T> at(char* start, int lane) const {
    double* mean = reinterpret_cast<double*>(start + values);
    return {{count, reinterpret_cast<Index*>(start + rival), mean, mean + count},
            reinterpret_cast<double*>(start + by_values),
            reinterpret_cast<std::uint32_t*>(start + shift),
            reinterpret_cast<Step<T>*>(start) + lane * lane_steps};
  }
};

struct alignas(16) Room {
  char bytes[12 << 10];  // 18 classes in float32, and 10 in float64
};

template <class T, bool Factored>
__global__ void __launch_bounds__(kWarp, 1)
    error_probability_kernel(Grid grid, Problem<T> p, Layout<T> layout, char* overflow) {
  char* start = overflow ? overflow + grid.block() * layout.bytes : shared<Room>().bytes;
  const int lane = threadIdx.x;
  for (Index row = grid.block(); row < p.in.rows; row += grid.blocks) {
    if constexpr (Factored)
      run_factored(p, layout.at(start, lane), row, lane);
    else
      run_example<kWarp>(p, layout.at(start, lane), row, lane);
  }
}

}  // namespace

template <class T>
void Kernels<T>::error_probability(const Classification<T>& in, T* out, Pair<T> slopes) const {
  const Problem<T> p{in, out, slopes};
  if (p.in.classes == 2 && !in.factored) {
    return launch(queue, error_probability_binary_kernel<T>, ceil_div(p.in.rows, kBinaryThreads),
                  kBinaryThreads, p);
  }
  const Layout<T> layout(p.in.classes);
  const bool fits = layout.bytes <= Index(sizeof(Room));
  const Index blocks = fits ? p.in.rows : smaller(p.in.rows, queue.wanted_blocks);
  const auto kernel =
      in.factored ? error_probability_kernel<T, true> : error_probability_kernel<T, false>;
  launch(queue, kernel, blocks, kWarp, p, layout,
         fits ? nullptr : scratch<char>(queue, blocks * layout.bytes));
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
