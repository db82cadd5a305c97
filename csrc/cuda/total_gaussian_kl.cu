// A network's KL: see cuda/tables.h for who owns what. A pack's padding adds nothing to it.
#include "cuda/tables.h"
#include "math/kl.h"

namespace wg::cuda {
namespace {

template <class T>
using Gaussians = Table<T, GaussianTensor<T>>;

template <class T>
__global__ void __launch_bounds__(kTableThreads)
    total_gaussian_kl_kernel(Grid grid, const Gaussians<T> table, double* parts) {
  double sum = 0;
  table.for_each_pack(grid, [&](const GaussianTensor<T>& tensor, PackPlace<T> x) {
    const Pack<T> mean = x.read(tensor.mean), prior_mean = x.read(tensor.prior_mean);
    const Pack<T> ratio = x.read(tensor.log_std_ratio);
    const T inverse = inverse_of_prior_std(*tensor.prior_std);
    T terms = 0;
    WG_FOR(u, kPack<T>) {
      terms += kl_of_means(mean[u], prior_mean[u], inverse);
      if (tensor.log_std_ratio) terms += kl_of_log_ratio(ratio[u]);
    }
    sum += terms;
  });
  write_block_sum<kTableThreads>(sum, parts + grid.block());
}

template <class T>
__global__ void __launch_bounds__(kTableThreads)
    total_gaussian_kl_backward_kernel(Grid grid, const Gaussians<T> table, const T* grad_out) {
  const T scale = *grad_out;
  table.for_each_pack(grid, [&](const GaussianTensor<T>& tensor, PackPlace<T> x) {
    const Pack<T> mean = x.read(tensor.mean), prior_mean = x.read(tensor.prior_mean);
    const Pack<T> ratio = x.read(tensor.log_std_ratio);
    const T inverse = inverse_of_prior_std(*tensor.prior_std);
    Pack<T> grad;
    WG_FOR(u, kPack<T>) grad[u] = scale * kl_slope_of_means(mean[u], prior_mean[u], inverse);
    x.write(grad, tensor.grad.first);
    if (!tensor.log_std_ratio) return;
    WG_FOR(u, kPack<T>) grad[u] = scale * kl_slope_of_log_ratio(ratio[u]);
    x.write(grad, tensor.grad.second);
  });
}

}  // namespace

template <class T>
void Kernels<T>::total_gaussian_kl(const GaussianTensor<T>* tensors, Index count, T* out) const {
  sum_over_tables(queue, total_gaussian_kl_kernel<T>, tensors, count, out);
}

template <class T>
void Kernels<T>::total_gaussian_kl_backward(const GaussianTensor<T>* tensors, Index count,
                                            const T* grad_out) const {
  for (const Gaussians<T>& table : Gaussians<T>::of(queue, tensors, count)) {
    launch(queue, total_gaussian_kl_backward_kernel<T>, table.blocks, kTableThreads, table,
           grad_out);
  }
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
