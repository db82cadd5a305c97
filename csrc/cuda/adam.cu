// Adam and the KL in one pass over the parameters: see cuda/tables.h for who owns what. A pack's
// padding is zero, and stays so.
#include "cuda/tables.h"

namespace wg::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kTableThreads, 1)
    adam_kernel(Grid grid, const Table<T, AdamTensor<T>> table, double* parts, const T* kl_weight) {
  const T weight = *kl_weight;
  double change = 0;
  table.for_each_pack(grid, [&](const AdamTensor<T>& tensor, PackPlace<T> x) {
    Pack<T> value = x.read(tensor.value), average = x.read(tensor.average);
    Pack<T> square = x.read(tensor.square);
    const Pack<T> grad = x.read(tensor.grad), prior_mean = x.read(tensor.prior_mean);
    const T inverse = tensor.prior_mean ? inverse_of_prior_std(*tensor.prior_std) : T(0);
    T terms = 0;
    WG_FOR(u, kPack<T>) {
      AdamState<T> state{value[u], average[u], square[u]};
      const KlTerm<T> kl{tensor.role, weight, prior_mean[u], inverse};
      terms += adam_step(state, grad[u], kl, tensor.rates);
      value[u] = state.value, average[u] = state.average, square[u] = state.square;
    }
    x.write(value, tensor.value), x.write(average, tensor.average), x.write(square, tensor.square);
    change += terms;
  });
  write_block_sum<kTableThreads>(change, parts + grid.block());
}

}  // namespace

template <class T>
void Kernels<T>::adam(const AdamTensor<T>* tensors, Index count, const T* kl_weight,
                      T* kl_change) const {
  sum_over_tables(queue, adam_kernel<T>, tensors, count, kl_change, kl_weight);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
