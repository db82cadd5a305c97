// A block owns an example at a time. Its warps take turns at the classes, and their lanes are
// points. The workspace is in global memory.
#include "cuda/team.h"
#include "math/correlated.h"

namespace wg::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr Index kTileSize = 8192;
// The workspaces hold at most this many numbers, or twice as many as the covariances.
constexpr Index kBudget = Index(1) << 26;

template <class T>
struct Workspaces {
  CorrelatedLayout layout;
  Index blocks;
  T* memory;
  std::int32_t* lists;

  Workspaces(const Queue& queue, const CorrelatedLogits<T>& in, Index tiles)
      : layout(in, kTileSize, tiles) {
    const Index budget = std::max(kBudget, 2 * in.rows * in.classes * in.rank);
    blocks = smaller(in.rows, std::clamp<Index>(budget / layout.size, 1, queue.wanted_blocks));
    memory = scratch<T>(queue, blocks * layout.size);
    lists = scratch<std::int32_t>(queue, blocks * in.classes);
  }

  // Calls f(example, row) for this block's rows.
  template <class F>
  WG_DEVICE void each_example(Grid grid, const CorrelatedLogits<T>& in, F f) const {
    const BlockTeam<T, kWarps> team;
    T* own = memory + grid.block() * layout.size;
    for (Index row = grid.block(); row < in.rows; row += grid.blocks) {
      f(CorrelatedExample(team, in, row, layout, own, lists + grid.block() * in.classes), row);
      team.wait();  // the workspace is free
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    correlated_cross_entropy_kernel(Grid grid, Workspaces<T> room, CorrelatedLogits<T> in,
                                    Labels labels, Tilts<T> tilts, T* out,
                                    CorrelatedGradient<T> slopes) {
  room.each_example(grid, in, [&](auto example, Index row) {
    const T loss = example.cross_entropy(labels, tilts, slopes);
    if (threadIdx.x == 0) out[row] = loss;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    correlated_softmax_kernel(Grid grid, Workspaces<T> room, CorrelatedLogits<T> in, Tilts<T> tilts,
                              SoftmaxAverages<T> out) {
  room.each_example(grid, in, [&](auto example, Index) { example.probabilities(tilts, out); });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    correlated_softmax_backward_kernel(Grid grid, Workspaces<T> room, CorrelatedLogits<T> in,
                                       const T* grad_p, CorrelatedGradient<T> grad) {
  room.each_example(grid, in, [&](auto example, Index) { example.pull_back(grad_p, grad); });
}

}  // namespace

template <class T>
void Kernels<T>::correlated_cross_entropy(const CorrelatedLogits<T>& in, const Labels& labels,
                                          const Tilts<T>& tilts, T* out,
                                          const CorrelatedGradient<T>& slopes) const {
  const Workspaces<T> room(queue, in, slopes.M ? kGradientTiles : 1);
  launch(queue, correlated_cross_entropy_kernel<T>, room.blocks, kThreads, room, in, labels, tilts,
         out, slopes);
}

template <class T>
void Kernels<T>::correlated_softmax(const CorrelatedLogits<T>& in, const Tilts<T>& tilts,
                                    const SoftmaxAverages<T>& out) const {
  const Workspaces<T> room(queue, in, out.tilted ? kTiltedTiles : 1);
  launch(queue, correlated_softmax_kernel<T>, room.blocks, kThreads, room, in, tilts, out);
}

template <class T>
void Kernels<T>::correlated_softmax_backward(const CorrelatedLogits<T>& in, const T* grad_p,
                                             const CorrelatedGradient<T>& grad) const {
  const Workspaces<T> room(queue, in, kGradientTiles);
  launch(queue, correlated_softmax_backward_kernel<T>, room.blocks, kThreads, room, in, grad_p,
         grad);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
