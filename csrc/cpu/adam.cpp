// Adam and the KL in one pass over the parameters. A stretch's padding is zero, and stays so.
#include "cpu/stretches.h"

namespace wg::cpu {

template <class T>
void Kernels<T>::adam(const AdamTensor<T>* tensors, Index count, const T* kl_weight,
                      T* kl_change) const {
  using V = Wide<T>;
  const auto step = [=](const AdamTensor<T> tensor, const Stretch<T> x) {
    const T *value = x.read(tensor.value, 0), *grad = x.read(tensor.grad, 1);
    const T *average = x.read(tensor.average, 2), *square = x.read(tensor.square, 3);
    const T* prior_mean = x.read(tensor.prior_mean, 4);
    KlTerm<V> kl{tensor.role, V(*kl_weight), V(0),
                 V(prior_mean ? inverse_of_prior_std(*tensor.prior_std) : T(0))};
    V change(0);
    for (Index j = 0; j < x.count; j += V::size) {
      AdamState<V> state{V::load(value + j), V::load(average + j), V::load(square + j)};
      if (prior_mean) kl.prior_mean = V::load(prior_mean + j);
      change = change + adam_step(state, V::load(grad + j), kl, tensor.rates);
      x.write(state.value, j, tensor.value);
      x.write(state.average, j, tensor.average);
      x.write(state.square, j, tensor.square);
    }
    return sum(change);
  };
  *kl_change = T(sum_over_stretches<T>(tensors, count, threads, step));
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
