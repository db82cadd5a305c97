// A block owns a stretch of one tensor, and its threads take turns at the 16-byte packs. The table
// of tensors is the kernel's parameter, so nothing is copied to the GPU. Going forward, each
// block leaves one part for `sum_slices`.
#include <vector>

#include "cuda/sums.h"
#include "math/kl.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTableSize = 60;  // what 4 KB of parameters hold; more tensors take more launches

template <class T>
struct Table {
  GaussianTensor<T> tensors[kTableSize];
  Index first_block[kTableSize];
  Index stretch, blocks;
  int count;
};

template <class T>
std::vector<Table<T>> tables_of(const Queue& queue, const GaussianTensor<T>* tensors, Index count) {
  constexpr Index kGrain = kThreads * kPack<T>;
  Index size = 0;
  for (Index i = 0; i < count; ++i) size += tensors[i].size;
  const Index stretch = std::max<Index>(ceil_div(size, queue.wanted_blocks * kGrain), 1) * kGrain;
  std::vector<Table<T>> tables(ceil_div(count, kTableSize));
  for (Index i = 0; i < count; ++i) {
    Table<T>& table = tables[i / kTableSize];
    table.tensors[table.count] = tensors[i];
    table.first_block[table.count++] = table.blocks;
    table.stretch = stretch;
    table.blocks += ceil_div(tensors[i].size, stretch);
  }
  return tables;
}

// What a thread has loaded of a tensor. The padding is zero, which adds nothing to the KL.
template <class T>
struct Packs {
  Index first;
  int count;
  T inverse_prior_std;
  Pack<T> mean, prior_mean, log_std_ratio;
};

// Calls f(tensor, packs) for each of this thread's packs.
template <class T, class F>
WG_DEVICE void for_each_pack(Grid grid, const Table<T>& table, F f) {
  constexpr int N = kPack<T>;
  int i = 0;
  while (i + 1 < table.count && table.first_block[i + 1] <= grid.block()) ++i;
  const GaussianTensor<T> tensor = table.tensors[i];
  const T inverse = inverse_of_prior_std(*tensor.prior_std);
  const Index begin = (grid.block() - table.first_block[i]) * table.stretch;
  const Index end = smaller(tensor.size, begin + table.stretch);
  for (Index first = begin + threadIdx.x * N; first < end; first += kThreads * N) {
    const int count = items_before(end, first, N);
    const auto read = [&](const T* from) {
      return from ? load<N>(View<T>{from, 0, 1}, 0, first, count) : Pack<T>{};
    };
    f(tensor, Packs<T>{first, count, inverse, read(tensor.mean), read(tensor.prior_mean),
                       read(tensor.log_std_ratio)});
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    total_gaussian_kl_kernel(Grid grid, const Table<T> table, double* parts) {
  double sum = 0;
  for_each_pack(grid, table, [&](const GaussianTensor<T>& tensor, const Packs<T>& x) {
    T terms = 0;
    WG_FOR(u, kPack<T>) {
      terms += kl_of_means(x.mean[u], x.prior_mean[u], x.inverse_prior_std);
      if (tensor.log_std_ratio) terms += kl_of_log_ratio(x.log_std_ratio[u]);
    }
    sum += terms;
  });
  write_block_sum<kThreads>(sum, parts + grid.block());
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    total_gaussian_kl_backward_kernel(Grid grid, const Table<T> table, const T* grad_out) {
  const T scale = *grad_out;
  for_each_pack(grid, table, [&](const GaussianTensor<T>& tensor, const Packs<T>& x) {
    Pack<T> grad;
    WG_FOR(u, kPack<T>) {
      grad[u] = scale * kl_slope_of_means(x.mean[u], x.prior_mean[u], x.inverse_prior_std);
    }
    store(tensor.grad.first + x.first, grad, x.count);
    if (!tensor.log_std_ratio) return;
    WG_FOR(u, kPack<T>) grad[u] = scale * kl_slope_of_log_ratio(x.log_std_ratio[u]);
    store(tensor.grad.second + x.first, grad, x.count);
  });
}

}  // namespace

template <class T>
void Kernels<T>::total_gaussian_kl(const GaussianTensor<T>* tensors, Index count, T* out) const {
  const std::vector<Table<T>> tables = tables_of(queue, tensors, count);
  Index blocks = 0;
  for (const Table<T>& table : tables) blocks += table.blocks;
  double* const parts = scratch<double>(queue, blocks);
  double* next = parts;
  for (const Table<T>& table : tables) {
    launch(queue, total_gaussian_kl_kernel<T>, table.blocks, kThreads, table, next);
    next += table.blocks;
  }
  sum_slices(queue, parts, blocks, 1, out);
}

template <class T>
void Kernels<T>::total_gaussian_kl_backward(const GaussianTensor<T>* tensors, Index count,
                                            const T* grad_out) const {
  for (const Table<T>& table : tables_of(queue, tensors, count))
    launch(queue, total_gaussian_kl_backward_kernel<T>, table.blocks, kThreads, table, grad_out);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
