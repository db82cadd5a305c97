// A network's KL. A stretch is padded with zeros, which add nothing to it.
#include "cpu/stretches.h"
#include "math/kl.h"

namespace wg::cpu {

template <class T>
void Kernels<T>::total_gaussian_kl(const GaussianTensor<T>* tensors, Index count, T* out) const {
  using V = Wide<T>;
  *out = T(sum_over_stretches<T>(tensors, count, threads, [](const auto& tensor, const auto x) {
    const T *mean = x.read(tensor.mean, 0), *prior_mean = x.read(tensor.prior_mean, 1);
    const T* ratio = x.read(tensor.log_std_ratio, 2);
    const V inverse(inverse_of_prior_std(*tensor.prior_std));
    V terms(0);
    for (Index j = 0; j < x.count; j += V::size) {
      terms = terms + kl_of_means(V::load(mean + j), V::load(prior_mean + j), inverse);
      if (ratio) terms = terms + kl_of_log_ratio(V::load(ratio + j));
    }
    return sum(terms);
  }));
}

template <class T>
void Kernels<T>::total_gaussian_kl_backward(const GaussianTensor<T>* tensors, Index count,
                                            const T* grad_out) const {
  using V = Wide<T>;
  sum_over_stretches<T>(tensors, count, threads, [=](const auto& tensor, const auto x) {
    const T *mean = x.read(tensor.mean, 0), *prior_mean = x.read(tensor.prior_mean, 1);
    const T* ratio = x.read(tensor.log_std_ratio, 2);
    const V scale(*grad_out), inverse(inverse_of_prior_std(*tensor.prior_std));
    for (Index j = 0; j < x.count; j += V::size) {
      const V slope = kl_slope_of_means(V::load(mean + j), V::load(prior_mean + j), inverse);
      x.write(scale * slope, j, tensor.grad.first);
      if (ratio) x.write(scale * kl_slope_of_log_ratio(V::load(ratio + j)), j, tensor.grad.second);
    }
    return 0;
  });
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
