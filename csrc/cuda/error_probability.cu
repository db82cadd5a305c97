// Two classes: a thread owns an example, and walks its one point in float64.
//
// More classes: a block of one warp owns an example at a time. Its lanes share the ordering and
// the factorisation of the margins, unless a library has done those. They are then lattice points,
// and at last share the entries of the gradient. The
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

// The team of math/orthant.h, for a block of one warp.
struct Warp {
  static constexpr int kLanes = kWarp;
  int lane;
  static WG_DEVICE void wait() { __syncthreads(); }
  static WG_DEVICE double sum(double x) { return sum_lanes(x, kWarp); }
};

// One lane's steps. Those of neighbouring lanes lie side by side.
template <class V>
struct LaneSteps {
  Step<V>* first;
  int stride;
  WG_DEVICE Step<V>& operator[](Index i) const { return first[int(i) * stride]; }
};

// One example's arrays, for a team of lanes that walk in the type V.
template <class V>
struct Workspace {
  Margins margins;
  double* grad_values;  // the gradients of the means, then of the factor
  std::uint32_t* shift;
  Step<V>* steps;
  int stride;

  WG_DEVICE LaneSteps<V> steps_of(int lane) const { return {steps + lane, stride}; }
};

template <int Lanes, class V>
WG_DEVICE V highest(V x) {
  for (int gap = Lanes / 2; gap > 0; gap /= 2) x = at_least(x, __shfl_xor_sync(kAllLanes, x, gap));
  return x;
}

// Sets `grad_values` to `kept` times itself, plus the gradients that `walk_back` left in the steps
// of the first `points` lanes.
template <class Team, class V>
WG_DEVICE void add_gradients(const Team& team, const Workspace<V>& w, int points, double kept) {
  const auto add = [&](Index at, auto of_point) {
    V sum = 0;
    for (int point = 0; point < points; ++point) sum += of_point(w.steps_of(point));
    w.grad_values[at] = kept * w.grad_values[at] + sum;
  };
  const Index count = w.margins.count;
  for (Index i = team.lane; i < count; i += Team::kLanes)
    add(i, [&](LaneSteps<V> steps) { return steps[i].response; });
  each_lower(team, count, [&](Index i, Index k) {
    add(count + lower(i, k), [&](LaneSteps<V> steps) {
      return steps[i].response * (k < i ? steps[k].noise : -steps[i].score);
    });
  });
}

// Every lane gets the same tally. The points' gradients are summed in `grad_values`.
template <class Team, class T, class V>
WG_DEVICE Tally integrate(const Team& team, const Problem<T>& p, const Workspace<V>& w, Index row) {
  constexpr int kLanes = Team::kLanes;
  const Index count = w.margins.count;
  for (Index i = 4 * team.lane; i + 1 < count; i += 4 * kLanes)
    lattice_shifts(*p.in.seed, p.in.first_example + row, i, count, w.shift);
  for (Index i = team.lane; i < count + lower(count, 0); i += kLanes) w.grad_values[i] = 0;
  team.wait();  // the margins and the shifts are ready
  Tally tally;
  for (Index first = 0; first < p.in.points; first += kLanes) {
    const int points = items_before(p.in.points, first, kLanes);
    const bool counted = team.lane < points;
    const auto word = [&](Index i) {
      return std::uint32_t(first + team.lane) * std::uint32_t(p.in.steps[i]) + w.shift[i];
    };
    const V log_weight = counted ? walk(w.margins, w.steps_of(team.lane), word) : V(-INFINITY);
    tally.misses -= sum_lanes(counted ? expm1(log_weight) : V(0), kLanes);
    // The branches below must be the same in every lane, so a NaN stays out of the peak.
    const double peak = highest<kLanes>(log_weight == log_weight ? log_weight : V(0));
    if (peak == -INFINITY) continue;
    const double kept = peak > tally.peak ? exp(tally.peak - peak) : 1;
    tally.peak = at_least(peak, tally.peak);
    const V weight = exp(log_weight - V(tally.peak));
    tally.scaled = kept * tally.scaled + sum_lanes(weight, kLanes);
    if (!p.slopes.first) continue;
    const auto later = [](Index, V) {};
    if (counted) walk_back(w.margins, w.steps_of(team.lane), weight, later, later);
    team.wait();  // every point has walked back
    add_gradients(team, w, points, kept);
    team.wait();  // the steps are free
  }
  return tally;
}

template <class Team, class T, class V>
WG_DEVICE void run_example(const Team& team, const Problem<T>& p, Workspace<V> w, Index row) {
  const Index count = w.margins.count, q = count + 1, y = p.in.target[row];
  const bool valid = w.margins.prepare(p.in.M + row * q, p.in.Q + row * q * q, y, team);
  const Tally tally = valid ? integrate(team, p, w, row) : Tally{};
  if (team.lane == 0) p.out[row] = valid ? T(tally.result(p.in.points, p.in.log_correct)) : T(NAN);
  if (!p.slopes.first) return;
  T *grad_M = p.slopes.first + row * q, *grad_Q = p.slopes.second + row * q * q;
  if (!valid) {
    for (Index i = team.lane; i < q; i += Team::kLanes) grad_M[i] = T(NAN);
    for (Index i = team.lane; i < q * q; i += Team::kLanes) grad_Q[i] = T(NAN);
    return;
  }
  const double scale = tally.gradient_scale(p.in.points, p.in.log_correct);
  for (Index i = team.lane; i < count + lower(count, 0); i += Team::kLanes)
    w.grad_values[i] = scaled_sum(w.grad_values[i], scale);
  team.wait();  // the gradients are scaled
  w.margins.pull_back(w.grad_values, w.grad_values + count, y, grad_M, grad_Q, team);
}

template <class T>
WG_DEVICE void run_factored(const Warp& team, const Problem<T>& p, Workspace<T> w, Index row) {
  const Index count = w.margins.count, square = count * count;
  w.margins.adopt(p.in.M + row * count, p.in.Q + row * square, team);
  const Tally tally = integrate(team, p, w, row);
  if (team.lane == 0) p.out[row] = T(tally.result(p.in.points, p.in.log_correct));
  if (!p.slopes.first) return;
  w.margins.hand_back(w.grad_values, w.grad_values + count,
                      tally.gradient_scale(p.in.points, p.in.log_correct),
                      p.slopes.first + row * count, p.slopes.second + row * square, team);
}

template <class T>
__global__ void __launch_bounds__(kBinaryThreads, 1)
    error_probability_binary_kernel(Grid grid, Problem<T> p) {
  const Index row = grid.block() * kBinaryThreads + threadIdx.x;
  if (row >= p.in.rows) return;
  Index rival;
  double mean, factor, grad_values[2];
  Step<double> step;
  const Workspace<double> w{{1, &rival, &mean, &factor}, grad_values, nullptr, &step, 1};
  run_example(OneLane{}, p, w, row);
}

// Where a warp's arrays start, in bytes.
template <class T>
struct Layout {
  Index count, stride, values, grad_values, rival, shift, bytes;

  Layout(Index classes, Index points) : count(classes - 1) {
    const Index size = count + lower(count, 0);
    stride = smaller<Index>(points, kWarp) | 1;  // an odd one spreads the margins over the banks
    values = count * stride * Index(sizeof(Step<T>));
    grad_values = values + 8 * size;
    rival = grad_values + 8 * size;
    shift = rival + 8 * count;
    bytes = ceil_div(shift + 4 * count, 16) * 16;
  }
  WG_DEVICE Workspace<T> at(char* start) const {
    double* mean = reinterpret_cast<double*>(start + values);
    return {{count, reinterpret_cast<Index*>(start + rival), mean, mean + count},
            reinterpret_cast<double*>(start + grad_values),
            reinterpret_cast<std::uint32_t*>(start + shift),
            reinterpret_cast<Step<T>*>(start),
            int(stride)};
  }
};

struct alignas(16) Room {
  char bytes[12 << 10];  // with 16 points, 24 classes in float32 and 16 in float64
};

template <class T, bool Factored>
__global__ void __launch_bounds__(kWarp, 1)
    error_probability_kernel(Grid grid, Problem<T> p, Layout<T> layout, char* overflow) {
  char* start = overflow ? overflow + grid.block() * layout.bytes : shared<Room>().bytes;
  const Warp team{int(threadIdx.x)};
  for (Index row = grid.block(); row < p.in.rows; row += grid.blocks) {
    if constexpr (Factored)
      run_factored(team, p, layout.at(start), row);
    else
      run_example(team, p, layout.at(start), row);
    team.wait();  // the workspace is free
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
  const Layout<T> layout(p.in.classes, p.in.points);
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
