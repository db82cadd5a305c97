// One thread owns one sum. Where the slices are many, a warp does, and its lanes take turns.
#include "cuda/sums.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 128;

template <class P, class T>
__global__ void __launch_bounds__(kThreads)
    sum_slices_kernel(Grid grid, const P* parts, Index slices, Index size, int lanes, T* out) {
  const Index i = grid.block() * (kThreads / lanes) + threadIdx.x / lanes;
  const int lane = threadIdx.x % lanes;
  double sum = 0;
  if (i < size) {
    for (Index slice = lane; slice < slices; slice += lanes) sum += parts[slice * size + i];
  }
  sum = sum_lanes(sum, lanes);
  if (i < size && lane == 0) out[i] = T(sum);
}

}  // namespace

template <class P, class T>
void sum_slices(const Queue& queue, const P* parts, Index slices, Index size, T* out) {
  const int lanes = slices > 2 * kWarp ? kWarp : 1;
  launch(queue, sum_slices_kernel<P, T>, ceil_div(size, kThreads / lanes), kThreads, parts, slices,
         size, lanes, out);
}

template void sum_slices(const Queue&, const float*, Index, Index, float*);
template void sum_slices(const Queue&, const double*, Index, Index, float*);
template void sum_slices(const Queue&, const double*, Index, Index, double*);

}  // namespace wg::cuda
