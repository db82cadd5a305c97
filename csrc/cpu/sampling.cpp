// Draws from the real network. A task owns a run of (example, group of four draws) pairs and
// sums all the units of each, so results are the same on any number of threads.
#include "cpu/activation_rows.h"
#include "cpu/products.h"

namespace wg::cpu {
namespace {

constexpr Index kSpan = 512, kGrain = 2048;

// Four rows of standard normals: draws 4 * group to 4 * group + 3, for `count` units.
template <class T>
__attribute__((noinline)) void fill_normals(const Draws& draws, Index row, Index group, Index unit,
                                            Index count, Block<T> out) {
  using U = WideWords<T>;
  const std::uint64_t seed = *draws.seed;
  const U example(draws.first_example + row), block(draws.first_draw / 4 + group),
      stream(draws.stream);
  Four<U> words[kSpan / Wide<T>::size];  // short loops, whose iterations overlap
  const Index vectors = ceil_div(count, Wide<T>::size);
  for (Index i = 0; i < vectors; ++i) {
    words[i] =
        philox(seed, U::ramp(draws.first_unit + unit + i * Wide<T>::size), example, block, stream);
  }
  for (int k = 0; k < 4; k += 2) {
    using V = Wide<T>;
    T *first = out[k], *second = out[k + 1];
    for (Index i = 0; i < vectors; ++i) normal_radius<V>(words[i].at[k]).store(first + i * V::size);
    for (Index i = 0; i < vectors; ++i) {
      const V radius = V::load(first + i * V::size);
      const SinCos<V> direction = normal_direction<V>(words[i].at[k + 1]);
      (radius * direction.cos).store(first + i * V::size);
      (radius * direction.sin).store(second + i * V::size);
    }
  }
}

}  // namespace

template <class T>
void Kernels<T>::standard_normal(Index rows, Index units, const Draws& draws, T* out) const {
  const Index groups = ceil_div(draws.count, 4), tiles = ceil_div(units, kSpan);
  const Index tasks = useful_threads(threads, rows * groups * units, kGrain);
  parallel(tasks, [&](Index task) {
    Tile<T> normals(4, kSpan);
    const Range items = share(rows * groups * tiles, tasks, task);
    for (Index item = items.begin; item < items.end; ++item) {
      const Index row = item / tiles / groups, group = item / tiles % groups,
                  unit = item % tiles * kSpan;
      const Index count = std::min(kSpan, units - unit);
      fill_normals<T>(draws, row, group, unit, count, normals);
      for (Index k = 0, draw = 4 * group; k < 4 && draw < draws.count; ++k, ++draw) {
        std::copy_n(normals[k], count, out + (row * draws.count + draw) * units + unit);
      }
    }
  });
}

template <class T>
void Kernels<T>::conditional_moments(const Hidden<T>& in, const Weights<T>& weights,
                                     const Draws& draws, Pair<T> out) const {
  using V = Wide<T>;
  const Index q = weights.outputs, groups = ceil_div(draws.count, 4);
  if (groups == 0) return;
  const Index variances = noise_rows(weights);
  const Index tasks = useful_threads(threads, in.rows * groups * in.units, kGrain);
  const auto sample = activation_rows<T>(in.activation.kind).sample;
  const auto parameters = in.activation.parameters.template as<T>();
  const auto start = [&](Index item) {
    return (item / groups * draws.count + item % groups * 4) * q;
  };
  parallel(tasks, [&](Index task) {
    WeightTile<T> w(q, kSpan);
    Tile<T> hidden(2, kSpan), phi(4, kSpan), squared(4, kSpan);
    const Range items = share(in.rows * groups, tasks, task);
    const Range mine{start(items.begin), start(items.end)};
    std::fill(out.first + mine.begin, out.first + mine.end, T(0));
    std::fill(out.second + mine.begin, out.second + mine.end, T(0));
    for (Index unit = 0; unit < in.units; unit += kSpan) {
      const Index count = std::min(kSpan, in.units - unit), width = padded<T>(count);
      w.load(weights.mean, weights.std, q, unit, count);
      for (Index item = items.begin; item < items.end; ++item) {
        const Index row = item / groups, group = item % groups,
                    n = std::min<Index>(4, draws.count - 4 * group);
        if (group == 0 || item == items.begin) {
          gather<T>(in.mean, row, 1, unit, count, {hidden[0], 0});
          gather<T>(in.var, row, 1, unit, count, {hidden[1], 0});
          for (Index j = 0; j < width; j += V::size)
            sqrt(V::load(hidden[1] + j)).store(hidden[1] + j);
        }
        fill_normals<T>(draws, row, group, unit, count, phi);
        for (Index k = 0; k < n; ++k)
          sample(hidden[0], hidden[1], width, parameters, phi[k], squared[k]);
        add_dots<T>(phi, n, w.mean, q, width, out.first + start(item), q);
        add_dots<T>(squared, n, w.variance, variances, width, out.second + start(item), q);
      }
    }
    for (Index at = mine.begin; variances < q && at < mine.end; at += q)
      std::fill_n(out.second + at + 1, q - 1, out.second[at]);
  });
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
