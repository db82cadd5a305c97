// The grid's threads take turns at the 16-byte packs. Each sums its own in float64, and each
// block leaves one part of every sum for `sum_slices`.
#include "cuda/sums.h"
#include "math/kl.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 256, kSums = 4;

template <class T>
Index blocks_for(const Queue& queue, const KlOperands<T>& in) {
  return smaller(ceil_div(in.size, kThreads * kPack<T>), queue.wanted_blocks);
}

// Calls f(first element, count, operands) for each of this thread's packs.
template <class T, class F>
WG_DEVICE void for_each_pack(Grid grid, const KlOperands<T>& in, F f) {
  constexpr int N = kPack<T>;
  const Index step = grid.blocks * kThreads * N;
  for (Index first = (grid.block() * kThreads + threadIdx.x) * N; first < in.size; first += step) {
    const int count = items_before(in.size, first, N);
    Pack<T> x[4];
    WG_FOR(i, 4) x[i] = load<N>(View<T>{in.data[i], 0, in.stride[i]}, 0, first, count);
    f(first, count, x);
  }
}

// In float32 an extreme ratio, or its square, would leave the range.
template <class T>
WG_DEVICE double of_stds(T std, T prior_std) {
  const T ratio = std / prior_std;
  if (is_single<T> && (ratio < T(1e-30) || ratio > T(1e18))) {
    return kl_of_stds<double>(std, prior_std);
  }
  return kl_of_stds(std, prior_std);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    gaussian_kl_kernel(Grid grid, KlOperands<T> in, double* parts) {
  const bool one_std = in.stride[1] == 0 && in.stride[3] == 0;
  double sum = 0;
  for_each_pack(grid, in, [&](Index, int count, const Pack<T>(&x)[4]) {
    WG_FOR(u, kPack<T>) {
      if (u >= count) continue;
      sum += kl_of_means(x[0][u], x[2][u], T(1) / x[3][u]);
      if (!one_std) sum += of_stds(x[1][u], x[3][u]);
    }
  });
  if (one_std && grid.block() == 0 && threadIdx.x == 0) {
    sum += double(in.size) * kl_of_stds<double>(*in.data[1], *in.data[3]);
  }
  write_block_sum<kThreads>(sum, parts + grid.block());
}

// Each operand that is wanted has a gradient for every element, or the parts of one number.
template <class T>
struct Gradients {
  T* elements[kSums];
  double* parts[kSums];
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    gaussian_kl_backward_kernel(Grid grid, KlOperands<T> in, const T* grad_out, Gradients<T> out) {
  const T scale = *grad_out;
  double sums[kSums] = {};
  for_each_pack(grid, in, [&](Index first, int count, const Pack<T>(&x)[4]) {
    Pack<T> grad[kSums] = {};
    WG_FOR(u, kPack<T>) {
      if (u >= count) continue;
      const KlGradient<T> g = kl_gradient(x[0][u], x[1][u], x[2][u], x[3][u]);
      grad[0][u] = scale * g.mean, grad[1][u] = scale * g.std;
      grad[2][u] = -scale * g.mean, grad[3][u] = scale * g.prior_std;
    }
    WG_FOR(i, kSums) {
      if (out.elements[i]) store(out.elements[i] + first, grad[i], count);
      if (out.parts[i]) WG_FOR(u, kPack<T>) sums[i] += grad[i][u];
    }
  });
  WG_FOR(i, kSums) {
    if (out.parts[i]) write_block_sum<kThreads>(sums[i], out.parts[i] + grid.block());
  }
}

}  // namespace

template <class T>
void Kernels<T>::gaussian_kl(const KlOperands<T>& in, T* out) const {
  const Index blocks = blocks_for(queue, in);
  double* parts = scratch<double>(queue, blocks);
  launch(queue, gaussian_kl_kernel<T>, blocks, kThreads, in, parts);
  sum_slices(queue, parts, blocks, 1, out);
}

template <class T>
void Kernels<T>::gaussian_kl_backward(const KlOperands<T>& in, const T* grad_out,
                                      T* const grad_operand[4]) const {
  const Index blocks = blocks_for(queue, in);
  const auto summed = [&](int i) { return grad_operand[i] && in.stride[i] == 0; };
  Gradients<T> out{};
  for (int i = 0; i < kSums; ++i) {
    if (summed(i))
      out.parts[i] = scratch<double>(queue, blocks);
    else
      out.elements[i] = grad_operand[i];
  }
  launch(queue, gaussian_kl_backward_kernel<T>, blocks, kThreads, in, grad_out, out);
  for (int i = 0; i < kSums; ++i) {
    if (summed(i)) sum_slices(queue, out.parts[i], blocks, 1, grad_operand[i]);
  }
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
