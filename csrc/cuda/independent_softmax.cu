// A block of one warp owns an example at a time. math/independent.h says what its lanes are. The
// batch of near classes is in shared memory, and the arrays over all classes in global memory.
#include "cuda/team.h"
#include "math/independent.h"

namespace wg::cuda {
namespace {

template <class T>
struct Workspaces {
  Index blocks, stride;
  T* arrays;
  std::int32_t* lists;

  Workspaces(const Queue& queue, const IndependentLogits<T>& in)
      : blocks(smaller(in.rows, 2 * queue.wanted_blocks)),
        stride(padded_for_lanes(in.classes)),
        arrays(scratch<T>(queue, blocks * kIndependentArrays * stride)),
        lists(scratch<std::int32_t>(queue, blocks * stride)) {}

  // Calls f(example, row) for this block's rows.
  template <class Link, class F>
  WG_DEVICE void each_example(Grid grid, const IndependentLogits<T>& in, F f) const {
    using Team = BlockTeam<T, 1>;
    using Batch = NearBatch<T, kWarp, kWarp>;
    const Team team;
    const Block<T> own{arrays + grid.block() * kIndependentArrays * stride, stride};
    std::int32_t* list = lists + grid.block() * stride;
    for (Index row = grid.block(); row < in.rows; row += grid.blocks) {
      f(IndependentExample<T, Team, Link, Batch>(team, in, row, shared<Batch>(), own, list), row);
      team.wait();  // the workspace is free
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kWarp, 1)
    independent_cross_entropy_kernel(Grid grid, Workspaces<T> room, IndependentLogits<T> in,
                                     Labels labels, T* out, Pair<T> slopes) {
  room.template each_example<Softmax>(grid, in, [&](auto example, Index row) {
    const T loss = example.cross_entropy(labels, row, slopes.from(row * in.classes));
    if (threadIdx.x == 0) out[row] = loss;
  });
}

template <class T, class Link>
__global__ void __launch_bounds__(kWarp, 1)
    independent_probabilities_kernel(Grid grid, Workspaces<T> room, IndependentLogits<T> in,
                                     T* out) {
  room.template each_example<Link>(
      grid, in, [&](auto example, Index row) { example.probabilities(out + row * in.classes); });
}

template <class T, class Link>
__global__ void __launch_bounds__(kWarp, 1)
    independent_probabilities_backward_kernel(Grid grid, Workspaces<T> room,
                                              IndependentLogits<T> in, const T* grad_p, const T* p,
                                              Pair<T> grad) {
  room.template each_example<Link>(grid, in, [&](auto example, Index row) {
    const Index first = row * in.classes;
    example.pull_back(grad_p + first, p + first, grad.from(first));
  });
}

}  // namespace

template <class T>
void Kernels<T>::independent_cross_entropy(const IndependentLogits<T>& in, const Labels& labels,
                                           T* out, Pair<T> slopes) const {
  const Workspaces<T> room(queue, in);
  launch(queue, independent_cross_entropy_kernel<T>, room.blocks, kWarp, room, in, labels, out,
         slopes);
}

template <class T>
void Kernels<T>::independent_probabilities(const IndependentLogits<T>& in, bool softmax,
                                           T* out) const {
  const Workspaces<T> room(queue, in);
  const auto kernel = softmax ? independent_probabilities_kernel<T, Softmax>
                              : independent_probabilities_kernel<T, Leading>;
  launch(queue, kernel, room.blocks, kWarp, room, in, out);
}

template <class T>
void Kernels<T>::independent_probabilities_backward(const IndependentLogits<T>& in, bool softmax,
                                                    const T* grad_p, const T* p,
                                                    Pair<T> grad) const {
  const Workspaces<T> room(queue, in);
  const auto kernel = softmax ? independent_probabilities_backward_kernel<T, Softmax>
                              : independent_probabilities_backward_kernel<T, Leading>;
  launch(queue, kernel, room.blocks, kWarp, room, in, grad_p, p, grad);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
