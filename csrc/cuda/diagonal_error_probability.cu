// A block owns an example at a time, and its threads take turns at the classes. Each thread reads
// only its own entries of the workspace, so they meet in the sums alone.
#include "cuda/sums.h"
#include "math/diagonal.h"

namespace wg::cuda {
namespace {

constexpr int kManyThreads = 256, kManyClasses = 128;

// The Team of math/diagonal.h.
template <class T, int Threads>
struct Lanes {
  using V = T;
  Index classes;

  template <class F>
  WG_DEVICE void each(F f) const {
    for (Index k = threadIdx.x; k < classes; k += Threads) f(k);
  }
  static WG_DEVICE T read(const T* row, Index k, Index label, T other) {
    return k == label ? other : row[k];
  }
  static WG_DEVICE void write(T* row, Index k, T x) { row[k] = x; }
  static WG_DEVICE T load(const T* at) { return *at; }
  static WG_DEVICE void store(T* at, T x) { *at = x; }
  static WG_DEVICE double sum(T x) { return sum_block<Threads>(x); }
  static WG_DEVICE double highest(T x) {
    return fold_block<Threads>(x, [](double a, double b) { return at_least(a, b); });
  }
  static WG_DEVICE bool owns(Index k) { return k % Threads == threadIdx.x; }
};

template <class T, int Threads>
__global__ void __launch_bounds__(Threads, 1)
    diagonal_error_probability_kernel(Grid grid, DiagonalClassification<T> in, T* workspaces,
                                      T* out, Pair<T> slopes) {
  const Index q = in.classes;
  const Lanes<T, Threads> lanes{q};
  T* workspace = workspaces + grid.block() * kDiagonalArrays * q;
  for (Index row = grid.block(); row < in.rows; row += grid.blocks) {
    T* grad_M = slopes.first ? slopes.first + row * q : nullptr;
    T* grad_D = slopes.first ? slopes.second + row * q : nullptr;
    const T result = DiagonalExample(lanes, in, row, workspace, q).run(grad_M, grad_D);
    if (threadIdx.x == 0) out[row] = result;
  }
}

}  // namespace

template <class T>
void Kernels<T>::diagonal_error_probability(const DiagonalClassification<T>& in, T* out,
                                            Pair<T> slopes) const {
  const Index blocks = smaller(in.rows, queue.wanted_blocks);
  T* workspaces = scratch<T>(queue, blocks * kDiagonalArrays * in.classes);
  const bool many = in.classes > kManyClasses;
  const auto kernel = many ? diagonal_error_probability_kernel<T, kManyThreads>
                           : diagonal_error_probability_kernel<T, kWarp>;
  launch(queue, kernel, blocks, many ? kManyThreads : kWarp, in, workspaces, out, slopes);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
