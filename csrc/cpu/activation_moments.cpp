// Elementwise moments. A task owns a run of tiles, each a stretch of one row.
#include "cpu/activation_rows.h"

namespace wg::cpu {
namespace {

constexpr Index kSpan = 512, kGrain = 8192;

// The costly part of a formula, worked out ahead for a stretch of a row. A whole formula is too
// long a chain for the processor to overlap with the next vector's.
constexpr Index kStretch = 256;

template <class T>
class Prefetcher {
  typename ActivationRows<T>::Ahead rows_;

 public:
  Prefetcher(const typename ActivationRows<T>::Ahead& rows, Index first, bool all) {
    WG_EACH(4) rows_[k] = rows[all ? k : k % 2] + first;
  }
  // Covers the Wide<T> at j.
  WG_INLINE void operator()(Index j) const {
    constexpr int kLines = ceil_div(sizeof(Wide<T>), 64);
    WG_EACH(4 * kLines) __builtin_prefetch(rows_[k % 4] + j + k / 4 * 64 / sizeof(T), 0, 2);
  }
};

template <class T, class Phi, class = void>
struct Prepared {
  using V = Wide<T>;
  void fill(const T*, const T*, Index count, const Prefetcher<T> prefetch) {
    for (Index j = 0; j < count; j += V::size) prefetch(j);
  }
  WG_INLINE Moments<V> moments(Index, V mu, V v, const Parameters<V>& parameters) const {
    return Phi::moments(mu, v, parameters);
  }
};

template <class T>
struct Kinks {
  alignas(64) T sigma[kStretch],
      inverse_sigma[kStretch], t[kStretch], density[kStretch], mass[kStretch];

  __attribute__((noinline)) void fill(const T* mu, const T* v, Index count,
                                      const Prefetcher<T> prefetch) {
    using W = Wide<T>;
    // The kinks are found a little ahead, so that the divider works while the exponentials do.
    constexpr Index kLead = 4 * W::size;
    for (Index j = 0; j < count + kLead; j += W::size) {
      if (j < count) {
        const Kink<W> at = locate_kink(W::load(mu + j), W::load(v + j));
        at.sigma.store(sigma + j), at.inverse_sigma.store(inverse_sigma + j), at.t.store(t + j);
      }
      if (j >= kLead) normal_density(W::load(t + (j - kLead))).store(density + (j - kLead));
    }
    for (Index j = 0; j < count; j += W::size) {
      prefetch(j);
      (W::load(density + j) * mills_ratio(W::load(t + j))).store(mass + j);
    }
  }
};

template <class T, class Phi>
struct Prepared<T, Phi, std::enable_if_t<std::is_base_of_v<Kinked<Phi>, Phi>>> : Kinks<T> {
  using V = Vec<T>;
  WG_INLINE Moments<V> moments(Index j, V mu, V v, const Parameters<V>& parameters) const {
    const Kink<V> at{V::load(this->sigma + j),
                     V::load(this->inverse_sigma + j),
                     V::load(this->t + j),
                     {V::load(this->density + j), V::load(this->mass + j)}};
    return Phi::from_kink(mu, v, at, parameters);
  }
};

template <class T>
struct Prepared<T, Sin> {
  using V = Vec<T>;
  alignas(64) T sin[kStretch], cos[kStretch], drop[kStretch];

  __attribute__((noinline)) void fill(const T* mu, const T* v, Index count,
                                      const Prefetcher<T> prefetch) {
    using W = Wide<T>;
    for (Index j = 0; j < count; j += W::size) {
      prefetch(j);
      const SinCos<W> wave = sincos(W::load(mu + j));
      wave.sin.store(sin + j), wave.cos.store(cos + j);
    }
    for (Index j = 0; j < count; j += W::size) Sin::decay(W::load(v + j)).store(drop + j);
  }
  WG_INLINE Moments<V> moments(Index j, V, V, const Parameters<V>&) const {
    return Sin::from_wave<V>({V::load(sin + j), V::load(cos + j)}, V::load(drop + j));
  }
};

// The mixture's sums, which four activations share.
template <class T>
struct Logistics {
  static constexpr int kOrders = Logistic<T>::kOrders, kSteps = kMixtureComponents<T>;
  alignas(64) T softplus[kOrders][kStretch], bump[3][kStretch], entropy[2][kStretch];

  __attribute__((noinline)) void sum_steps(const T* mu, const T* v, Index count, T scale,
                                           const Prefetcher<T> prefetch) {
    using V = Vec<T>;
    for (Index j = 0; j < count; j += V::size) {
      prefetch(j);
      Logistic<V> logistic(V(scale) * V::load(mu + j), V(scale * scale) * V::load(v + j));
      MixtureStep<V> steps[kSteps];
      for (int i = 0; i < kSteps; ++i) steps[i] = logistic.locate(mixture_component<T>(i));
      for (MixtureStep<V>& step : steps) step.tail.density = normal_density(step.t);
      for (MixtureStep<V>& step : steps) step.tail.mass = step.tail.density * mills_ratio(step.t);
      for (int i = 0; i < kSteps; ++i) logistic.add(mixture_component<T>(i), steps[i]);
      WG_EACH(kOrders) logistic.softplus.at[k].store(softplus[k] + j);
      WG_EACH(3) logistic.bump.at[k].store(bump[k] + j);
      WG_EACH(2) logistic.entropy.at[k].store(entropy[k] + j);
    }
  }
};

template <class T, class Phi>
struct Prepared<T, Phi, std::enable_if_t<std::is_base_of_v<Mixed<Phi>, Phi>>> : Logistics<T> {
  using V = Vec<T>;
  void fill(const T* mu, const T* v, Index count, const Prefetcher<T> prefetch) {
    this->sum_steps(mu, v, count, T(Phi::kScale), prefetch);
  }
  WG_INLINE Moments<V> moments(Index j, V mu, V v, const Parameters<V>&) const {
    Logistic<V> logistic(V(Phi::kScale) * mu, V(Phi::kScale * Phi::kScale) * v);
    WG_EACH(this->kOrders) logistic.softplus.at[k] = V::load(this->softplus[k] + j);
    WG_EACH(3) logistic.bump.at[k] = V::load(this->bump[k] + j);
    WG_EACH(2) logistic.entropy.at[k] = V::load(this->entropy[k] + j);
    return Phi::from_logistic(mu, logistic);
  }
};

template <class T, class Phi>
struct Prepared<T, Phi, std::enable_if_t<std::is_base_of_v<LongFormula, Phi>>> {
  using V = Vec<T>;
  Moments<V> found[kStretch / V::size];

  __attribute__((noinline)) void fill(const T* mu, const T* v, Index count,
                                      const Parameters<T>& parameters,
                                      const Prefetcher<T> prefetch) {
    const auto vectors = parameters.template as<V>();
    for (Index j = 0; j < count; j += V::size) {
      prefetch(j);
      found[j / V::size] = Phi::moments(V::load(mu + j), V::load(v + j), vectors);
    }
  }
  WG_INLINE Moments<V> moments(Index j, V, V, const Parameters<V>&) const {
    return found[j / V::size];
  }
};

// With `slope`, row kSecond is for E[phi'] in place of E[phi^2]. That is a branch and not a
// template parameter, which would compile each formula twice more.
template <class T, class Phi, bool Backward>
__attribute__((noinline)) void sweep(const T* mu, const T* v, Index count,
                                     const Parameters<T>& parameters, const Block<T> rows,
                                     const Pair<T> grad,
                                     const typename ActivationRows<T>::Ahead& ahead, bool slope) {
  using V = typename Prepared<T, Phi>::V;
  const auto vectors = parameters.template as<V>();
  Prepared<T, Phi> prepared;
  for (Index first = 0; first < count; first += kStretch) {
    const Index end = std::min(count, first + kStretch);
    if constexpr (std::is_base_of_v<LongFormula, Phi>)
      prepared.fill(mu + first, v + first, end - first, parameters, {ahead, first, Backward});
    else
      prepared.fill(mu + first, v + first, end - first, {ahead, first, Backward});
    for (Index j = first; j < end; j += V::size) {
      const V mu_j = V::load(mu + j), v_j = V::load(v + j);
      const Moments<V> m = checked(prepared.moments(j - first, mu_j, v_j, vectors), mu_j, v_j);
      if constexpr (Backward) {
        const V grad_mean = V::load(rows[kMean] + j), grad_variance = V::load(rows[kVariance] + j),
                grad_third = V::load(rows[kSecond] + j);
        const InputGradient<V> grad_input =
            slope ? pull_back_layer(m, grad_mean, grad_variance, grad_third)
                  : pull_back(m, grad_mean, grad_variance, grad_third);
        grad_input.mu.store(grad.first + j);
        grad_input.v.store(grad.second + j);
      }
      m.mean.store(rows[kMean] + j);
      m.variance.store(rows[kVariance] + j);
      (!Backward && slope ? slope_of(m) : m.variance + m.mean * m.mean).store(rows[kSecond] + j);
    }
  }
}

template <class T, class Phi, bool Slope>
void moments(const T* mu, const T* v, Index count, const Parameters<T>& parameters, Block<T> out,
             const typename ActivationRows<T>::Ahead& ahead) {
  sweep<T, Phi, false>(mu, v, count, parameters, out, {}, ahead, Slope);
}

template <class T, class Phi, bool Slope>
void gradients(const T* mu, const T* v, Index count, const Parameters<T>& parameters, Block<T> both,
               Pair<T> grad, const typename ActivationRows<T>::Ahead& ahead) {
  sweep<T, Phi, true>(mu, v, count, parameters, both, grad, ahead, Slope);
}

template <class T, class Phi>
void sample(const T* mu, const T* sigma, Index count, const Parameters<T>& parameters, T* phi,
            T* squared) {
  using V = Wide<T>;
  const auto vectors = parameters.template as<V>();
  for (Index j = 0; j < count; j += V::size) {
    const V x = Phi::apply(V::load(mu + j) + V::load(sigma + j) * V::load(phi + j), vectors);
    x.store(phi + j);
    (x * x).store(squared + j);
  }
}

// Calls body(row, column, count, mu, v, scratch) for every tile. `scratch` has rows for the
// moments and for two gradients.
template <class T, class F>
void for_each_tile(const Hidden<T>& in, int threads, F body) {
  const Index per_row = ceil_div(in.units, kSpan),
              tasks = useful_threads(threads, in.rows * in.units, kGrain);
  parallel(tasks, [&](Index task) {
    Tile<T> scratch(kMomentRows + 2, kSpan);
    const Range tiles = share(in.rows * per_row, tasks, task);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      const Index row = tile / per_row, column = tile % per_row * kSpan,
                  count = std::min(kSpan, in.units - column);
      const T* mu = window(in.mean, row, 1, column, count, {scratch[kMomentRows], 0}).data;
      const T* v = window(in.var, row, 1, column, count, {scratch[kMomentRows + 1], 0}).data;
      body(row, column, count, mu, v, scratch);
    }
  });
}

// Takes the gradients in the first rows of `scratch` back to mu and v, at `offset` in
// `grad_hidden`.
template <class T>
void pull_back_tile(decltype(ActivationRows<T>::pull_back) pull_back, const T* mu, const T* v,
                    Index count, const Parameters<T>& parameters, Block<T> scratch,
                    Pair<T> grad_hidden, Index offset) {
  const Pair<T> grad{scratch[kMomentRows], scratch[kMomentRows + 1]};
  pull_back(mu, v, padded<T>(count), parameters, scratch, grad, {mu, v, mu, v});
  if (grad_hidden.first) std::copy_n(grad.first, count, grad_hidden.first + offset);
  if (grad_hidden.second) std::copy_n(grad.second, count, grad_hidden.second + offset);
}

}  // namespace

template <class T>
ActivationRows<T> activation_rows(int kind) {
  return with_activation(kind, [](auto phi) {
    using Phi = decltype(phi);
    return ActivationRows<T>{moments<T, Phi, false>, gradients<T, Phi, false>,
                             moments<T, Phi, true>, gradients<T, Phi, true>, sample<T, Phi>};
  });
}

template <class T>
void Kernels<T>::activation_moments(const Hidden<T>& in, bool central, Pair<T> out) const {
  const auto phi = activation_rows<T>(in.activation.kind);
  const auto parameters = in.activation.parameters.template as<T>();
  for_each_tile(
      in, threads,
      [&](Index row, Index column, Index count, const T* mu, const T* v, Block<T> scratch) {
        phi.moments(mu, v, padded<T>(count), parameters, scratch, {mu, v});
        const Index at = row * in.units + column;
        std::copy_n(scratch[kMean], count, out.first + at);
        std::copy_n(scratch[central ? kVariance : kSecond], count, out.second + at);
      });
}

template <class T>
void Kernels<T>::activation_moments_backward(const Hidden<T>& in, bool central, View<T> grad_first,
                                             View<T> grad_second, Pair<T> grad_hidden) const {
  const auto phi = activation_rows<T>(in.activation.kind);
  const auto parameters = in.activation.parameters.template as<T>();
  for_each_tile(
      in, threads,
      [&](Index row, Index column, Index count, const T* mu, const T* v, Block<T> scratch) {
        gather(grad_first, row, 1, column, count, {scratch[kMean], 0});
        gather(grad_second, row, 1, column, count, {scratch[central ? kVariance : kSecond], 0});
        std::fill_n(scratch[central ? kSecond : kVariance], padded<T>(count), T(0));
        pull_back_tile(phi.pull_back, mu, v, count, parameters, scratch, grad_hidden,
                       row * in.units + column);
      });
}

template <class T>
void Kernels<T>::layer_moments(const Hidden<T>& in, LayerMoments<T*> out) const {
  const auto phi = activation_rows<T>(in.activation.kind);
  const auto parameters = in.activation.parameters.template as<T>();
  for_each_tile(
      in, threads,
      [&](Index row, Index column, Index count, const T* mu, const T* v, Block<T> scratch) {
        phi.layer_moments(mu, v, padded<T>(count), parameters, scratch, {mu, v});
        const Index at = row * in.units + column;
        std::copy_n(scratch[kMean], count, out.mean + at);
        std::copy_n(scratch[kVariance], count, out.variance + at);
        std::copy_n(scratch[kSecond], count, out.slope + at);
      });
}

template <class T>
void Kernels<T>::layer_moments_backward(const Hidden<T>& in, const LayerMoments<View<T>>& grad_out,
                                        Pair<T> grad_hidden) const {
  const auto phi = activation_rows<T>(in.activation.kind);
  const auto parameters = in.activation.parameters.template as<T>();
  for_each_tile(
      in, threads,
      [&](Index row, Index column, Index count, const T* mu, const T* v, Block<T> scratch) {
        gather(grad_out.mean, row, 1, column, count, {scratch[kMean], 0});
        gather(grad_out.variance, row, 1, column, count, {scratch[kVariance], 0});
        gather(grad_out.slope, row, 1, column, count, {scratch[kSecond], 0});
        pull_back_tile(phi.layer_pull_back, mu, v, count, parameters, scratch, grad_hidden,
                       row * in.units + column);
      });
}

template ActivationRows<WG_REAL> activation_rows(int);
template struct Kernels<WG_REAL>;

}  // namespace wg::cpu
