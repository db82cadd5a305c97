// A thread owns one 16-byte pack of one row.
#include "cuda/hidden.h"

namespace wg::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
struct Place {
  Index row, unit;
  int count;

  WG_DEVICE Place(Grid grid, const Hidden<T>& in) {
    const Index packs = ceil_div(in.units, kPack<T>), i = grid.block() * kThreads + threadIdx.x;
    row = i / packs, unit = (i - row * packs) * kPack<T>;
    count = row < in.rows ? items_before(in.units, unit, kPack<T>) : 0;
  }
  WG_DEVICE Pack<T> read(const View<T>& from) const {
    return load<kPack<T>>(from, row, unit, count);
  }
};

template <class T>
Index blocks(const Hidden<T>& in) {
  return ceil_div(in.rows * ceil_div(in.units, kPack<T>), kThreads);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    activation_moments_kernel(Grid grid, Hidden<T> in, bool central, Pair<T> out) {
  const Place<T> at(grid, in);
  if (at.count == 0) return;
  Spread<T> m[kPack<T>];
  moments(in.activation, at.read(in.mean), at.read(in.var), m);
  Pack<T> first, second;
  WG_FOR(u, kPack<T>) first[u] = m[u].mean, second[u] = central ? m[u].variance : m[u].second();
  store(out.first + at.row * in.units + at.unit, first, at.count);
  store(out.second + at.row * in.units + at.unit, second, at.count);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    activation_moments_backward_kernel(Grid grid, Hidden<T> in, bool central, View<T> grad_first,
                                       View<T> grad_second, StoredGradient grad_hidden) {
  const Place<T> at(grid, in);
  if (at.count == 0) return;
  const Pack<T> mu = at.read(in.mean), v = at.read(in.var), other = at.read(grad_second), zero{};
  const MomentGradient<T> grad{at.read(grad_first), central ? other : zero, central ? zero : other};
  Moments<T> m[kPack<T>];
  moments(in.activation, mu, v, m);
  grad.store(m, Format::kReal, grad_hidden, at.row * in.units + at.unit, at.count);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    layer_moments_kernel(Grid grid, Hidden<T> in, LayerMoments<T*> out) {
  const Place<T> at(grid, in);
  if (at.count == 0) return;
  Moments<T> m[kPack<T>];
  moments(in.activation, at.read(in.mean), at.read(in.var), m);
  Pack<T> mean, variance, slope;
  WG_FOR(u, kPack<T>) mean[u] = m[u].mean, variance[u] = m[u].variance, slope[u] = slope_of(m[u]);
  const Index offset = at.row * in.units + at.unit;
  store(out.mean + offset, mean, at.count);
  store(out.variance + offset, variance, at.count);
  store(out.slope + offset, slope, at.count);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    layer_moments_backward_kernel(Grid grid, Hidden<T> in, LayerMoments<View<T>> grad_out,
                                  Pair<T> grad_hidden) {
  const Place<T> at(grid, in);
  if (at.count == 0) return;
  const Pack<T> mu = at.read(in.mean), v = at.read(in.var), grad_mean = at.read(grad_out.mean),
                grad_variance = at.read(grad_out.variance), grad_slope = at.read(grad_out.slope);
  Moments<T> m[kPack<T>];
  moments(in.activation, mu, v, m);
  Pack<T> grad_mu, grad_v;
  WG_FOR(u, kPack<T>) {
    const InputGradient<T> grad =
        pull_back_layer(m[u], grad_mean[u], grad_variance[u], grad_slope[u]);
    grad_mu[u] = grad.mu, grad_v[u] = grad.v;
  }
  const Index offset = at.row * in.units + at.unit;
  if (grad_hidden.first) store(grad_hidden.first + offset, grad_mu, at.count);
  if (grad_hidden.second) store(grad_hidden.second + offset, grad_v, at.count);
}

}  // namespace

template <class T>
void Kernels<T>::activation_moments(const Hidden<T>& in, bool central, Pair<T> out) const {
  launch(queue, activation_moments_kernel<T>, blocks(in), kThreads, in, central, out);
}

template <class T>
void Kernels<T>::activation_moments_backward(const Hidden<T>& in, bool central, View<T> grad_first,
                                             View<T> grad_second, Pair<T> grad_hidden) const {
  launch(queue, activation_moments_backward_kernel<T>, blocks(in), kThreads, in, central,
         grad_first, grad_second, StoredGradient(grad_hidden));
}

template <class T>
void Kernels<T>::layer_moments(const Hidden<T>& in, LayerMoments<T*> out) const {
  launch(queue, layer_moments_kernel<T>, blocks(in), kThreads, in, out);
}

template <class T>
void Kernels<T>::layer_moments_backward(const Hidden<T>& in, const LayerMoments<View<T>>& grad_out,
                                        Pair<T> grad_hidden) const {
  launch(queue, layer_moments_backward_kernel<T>, blocks(in), kThreads, in, grad_out, grad_hidden);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cuda
