// A thread owns a window. Going back, each launch takes windows that lie far enough apart to share
// no input, so the gradients add up in a fixed order.
#include "cuda/launch.h"
#include "math/maximum.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 128;

// Calls f(maximum, at) for a window. `at` has the offset of the tap that is being visited, or -1.
template <class T, class F>
WG_DEVICE void with_maximum(const Pooling<T>& in, Index plane, const Index (&place)[3], F f) {
  Index at = -1;
  const auto each = [&](auto visit) {
    each_tap(in.axes, place, [&](Index tap, Index offset) {
      at = offset < 0 ? -1 : plane * in.plane_size() + offset;
      visit(tap, at < 0 ? T(kNeverLargest) : in.mean[at], at < 0 ? T(0) : in.var[at]);
    });
  };
  const auto skips = [](bool counts) { return !counts; };
  Maximum<T, decltype(each), decltype(skips)> maximum(each, skips, in.rule, in.nodes);
  f(maximum, at);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    max_pool_moments_kernel(Grid grid, Pooling<T> in, Pair<T> out) {
  const Index window = grid.block() * kThreads + threadIdx.x;
  if (window >= in.planes * in.windows()) return;
  Index place[3];
  with_maximum(in, in.locate(window, place), place, [&](const auto& maximum, const Index&) {
    out.first[window] = maximum.mean(), out.second[window] = maximum.variance();
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    clear_pair_kernel(Grid grid, Index size, Pair<T> out) {
  const Index i = grid.block() * kThreads + threadIdx.x;
  if (i < size) out.first[i] = out.second[i] = 0;
}

// Along each axis: the windows `first`, `first + period`, and so on, `count` in all.
struct Apart {
  Index first[3], period[3], count[3];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    max_pool_moments_backward_kernel(Grid grid, Pooling<T> in, Apart apart, const T* grad_mean,
                                     const T* grad_var, Pair<T> grad) {
  Index plane = grid.block() * kThreads + threadIdx.x, place[3];
  WG_UNROLL
  for (int axis = 2; axis >= 0; --axis) {
    place[axis] = apart.first[axis] + plane % apart.count[axis] * apart.period[axis];
    plane /= apart.count[axis];
  }
  if (plane >= in.planes) return;
  const auto [d, h, w] = in.axes;
  const Index window =
      ((plane * d.windows + place[0]) * h.windows + place[1]) * w.windows + place[2];
  with_maximum(in, plane, place, [&](auto& maximum, const Index& at) {
    maximum.pull_back(grad_mean[window], grad_var[window], [&](Index, T mean, T var) {
      if (at >= 0) grad.first[at] += mean, grad.second[at] += var;
    });
  });
}

}  // namespace

template <class T>
void Kernels<T>::max_pool_moments(const Pooling<T>& in, Pair<T> out) const {
  launch(queue, max_pool_moments_kernel<T>, ceil_div(in.planes * in.windows(), kThreads), kThreads,
         in, out);
}

template <class T>
void Kernels<T>::max_pool_moments_backward(const Pooling<T>& in, const T* grad_mean,
                                           const T* grad_var, Pair<T> grad) const {
  const Index size = in.planes * in.plane_size();
  launch(queue, clear_pair_kernel<T>, ceil_div(size, kThreads), kThreads, size, grad);
  Apart apart{};
  Index launches = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const WindowAxis& along = in.axes[axis];
    const Index span = (along.taps - 1) * along.dilation + 1;
    launches *= apart.period[axis] = smaller(ceil_div(span, along.stride), along.windows);
  }
  for (Index turn = 0; turn < launches; ++turn) {
    Index rest = turn, windows = in.planes;
    for (int axis = 0; axis < 3; rest /= apart.period[axis++]) {
      apart.first[axis] = rest % apart.period[axis];
      windows *= apart.count[axis] =
          ceil_div(in.axes[axis].windows - apart.first[axis], apart.period[axis]);
    }
    launch(queue, max_pool_moments_backward_kernel<T>, ceil_div(windows, kThreads), kThreads, in,
           apart, grad_mean, grad_var, grad);
  }
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
