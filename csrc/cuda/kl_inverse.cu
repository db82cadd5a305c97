// A thread owns an element.
#include "cuda/launch.h"
#include "math/kl_inverse.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    kl_inverse_kernel(Grid grid, KlInversion<T> in, T* out, Pair<T> slopes) {
  const Index i = grid.block() * kThreads + threadIdx.x;
  if (i < in.size) invert_element(in, i, out, slopes);
}

}  // namespace

template <class T>
void Kernels<T>::kl_inverse(const KlInversion<T>& in, T* out, Pair<T> slopes) const {
  launch(queue, kl_inverse_kernel<T>, ceil_div(in.size, kThreads), kThreads, in, out, slopes);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
