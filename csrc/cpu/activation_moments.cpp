// Elementwise moments. A task owns a run of tiles, each a stretch of one row.
#include "cpu/activation_rows.h"

namespace wg::cpu {
namespace {

constexpr Index kSpan = 512, kGrain = 8192;

template <class T, class Phi, bool Derivatives>
void evaluate(const T* mu, const T* v, Index count, T parameter, Block<T> out,
              Pair<const T> ahead) {
  using V = Wide<T>;
  for (Index j = 0; j < count; j += V::size) {
    WG_EACH(int(ceil_div(sizeof(V), 64))) {
      __builtin_prefetch(ahead.first + j + k * 64 / sizeof(T), 0, 2);
      __builtin_prefetch(ahead.second + j + k * 64 / sizeof(T), 0, 2);
    }
    const Moments<V> m = activation_moments<Phi>(V::load(mu + j), V::load(v + j), V(parameter));
    m.mean.store(out[kMean] + j);
    m.variance.store(out[kVariance] + j);
    (m.variance + m.mean * m.mean).store(out[kSecond] + j);
    if constexpr (Derivatives) {
      m.mean_mu.store(out[kMeanMu] + j);
      m.mean_v.store(out[kMeanV] + j);
      m.variance_mu.store(out[kVarianceMu] + j);
      m.variance_v.store(out[kVarianceV] + j);
    }
  }
}

template <class T, class Phi>
void sample(const T* mu, const T* sigma, Index count, T parameter, T* phi, T* squared) {
  using V = Wide<T>;
  for (Index j = 0; j < count; j += V::size) {
    const V x = Phi::apply(V::load(mu + j) + V::load(sigma + j) * V::load(phi + j), V(parameter));
    x.store(phi + j);
    (x * x).store(squared + j);
  }
}

// Calls body(row, column, count, moments, scratch) with the moments of every tile.
template <class T, class F>
void for_each_tile(const Hidden<T>& in, int threads,
                   typename ActivationRows<T>::Evaluate moments_of, F body) {
  const Index per_row = ceil_div(in.units, kSpan),
              tasks = useful_threads(threads, in.rows * in.units, kGrain);
  parallel(tasks, [&](Index task) {
    Tile<T> moments(kMomentRows, kSpan), scratch(4, kSpan);
    const Range tiles = share(in.rows * per_row, tasks, task);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      const Index row = tile / per_row, column = tile % per_row * kSpan,
                  count = std::min(kSpan, in.units - column);
      const T* mu = window(in.mean, row, 1, column, count, {scratch[0], 0}).data;
      const T* v = window(in.var, row, 1, column, count, {scratch[1], 0}).data;
      moments_of(mu, v, padded<T>(count), T(in.activation.parameter), moments, {mu, v});
      body(row, column, count, moments, scratch);
    }
  });
}

}  // namespace

template <class T>
ActivationRows<T> activation_rows(int kind) {
  return with_activation(kind, [](auto phi) {
    using Phi = decltype(phi);
    return ActivationRows<T>{evaluate<T, Phi, false>, evaluate<T, Phi, true>, sample<T, Phi>};
  });
}

template <class T>
void Kernels<T>::activation_moments(const Hidden<T>& in, bool central, Pair<T> out) const {
  for_each_tile(in, threads, activation_rows<T>(in.activation.kind).moments,
                [&](Index row, Index column, Index count, Tile<T>& moments, Tile<T>&) {
                  std::copy_n(moments[kMean], count, out.first + row * in.units + column);
                  std::copy_n(moments[central ? kVariance : kSecond], count,
                              out.second + row * in.units + column);
                });
}

template <class T>
void Kernels<T>::activation_moments_backward(const Hidden<T>& in, bool central, View<T> by_first,
                                             View<T> by_second, Pair<T> by_hidden) const {
  static constexpr T zeros[kSpan] = {};
  for_each_tile(in, threads, activation_rows<T>(in.activation.kind).moments_and_derivatives,
                [&](Index row, Index column, Index count, Tile<T>& moments, Tile<T>& scratch) {
                  const T* first = window(by_first, row, 1, column, count, {scratch[0], 0}).data;
                  const T* second = window(by_second, row, 1, column, count, {scratch[1], 0}).data;
                  pull_back_row<T>(moments, first, central ? second : zeros,
                                   central ? zeros : second, padded<T>(count), scratch[2],
                                   scratch[3]);
                  if (by_hidden.first)
                    std::copy_n(scratch[2], count, by_hidden.first + row * in.units + column);
                  if (by_hidden.second)
                    std::copy_n(scratch[3], count, by_hidden.second + row * in.units + column);
                });
}

template ActivationRows<WG_REAL> activation_rows(int);
template struct Kernels<WG_REAL>;

}  // namespace wg::cpu
