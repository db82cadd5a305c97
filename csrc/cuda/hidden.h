// The hidden units: reading them in any format, their moments, and writing their gradients.
#pragma once

#include "cuda/ordinary.h"
#include "cuda/packs.h"

namespace wg::cuda {

// A pack of `mean` and one of `var` as they lie in memory. Widening them is a separate step, so
// that a thread can ask for the next pair and go on computing while it arrives.
template <class T, int N = kPack<T>>
class Fetched {
  using Narrow = Pack<std::uint16_t, N>;
  Pack<T, N> mean_, var_;

  static WG_DEVICE Pack<T, N> fetch(const StoredHidden::Matrix& from, Format format, Index row,
                                    Index unit, int count) {
    if (!is_single<T> || format == Format::kReal) {
      const View<T> view{static_cast<const T*>(from.data), from.row_stride, from.column_stride};
      return load<N>(view, row, unit, count);
    }
    const View<std::uint16_t> view{static_cast<const std::uint16_t*>(from.data), from.row_stride,
                                   from.column_stride};
    Pack<T, N> bits{};
    const std::uint16_t* first = view.data + offset_of(view, row, unit);
    if (is_one_load<N>(view, first, count)) {  // as whole words, which need no unpacking yet
      const auto words = *reinterpret_cast<const Pack<std::uint32_t, (N + 1) / 2>*>(first);
      memcpy(&bits, &words, sizeof words);
    } else {
      const Narrow narrow = gather<N>(view, first, count);
      memcpy(&bits, &narrow, sizeof narrow);
    }
    return bits;
  }

  static WG_DEVICE Pack<T, N> widen(Pack<T, N> bits, Format format) {
    if (!is_single<T> || format == Format::kReal) return bits;
    Narrow narrow;
    memcpy(&narrow, &bits, sizeof narrow);
    WG_FOR(u, N) bits[u] = format == Format::kHalf ? from_half(narrow[u]) : from_bfloat(narrow[u]);
    return bits;
  }

 public:
  // Past `count`, the units are N(0, 0), whose moments and derivatives are finite.
  WG_DEVICE Fetched(const StoredHidden& in, Index row, Index unit, int count)
      : mean_(fetch(in.mean, in.format, row, unit, count)),
        var_(fetch(in.var, in.format, row, unit, count)) {}

  WG_DEVICE Pack<T, N> mean(Format format) const { return widen(mean_, format); }
  WG_DEVICE Pack<T, N> var(Format format) const { return widen(var_, format); }
};

template <class T, int N>
WG_DEVICE void store_as(Format format, void* to, Index offset, const Pack<T, N>& pack, int count) {
  if (!to) return;
  if (is_single<T> && format != Format::kReal) {
    Pack<std::uint16_t, N> narrow;
    WG_FOR(u, N) {
      narrow[u] = format == Format::kHalf ? to_half(float(pack[u])) : to_bfloat(float(pack[u]));
    }
    store(static_cast<std::uint16_t*>(to) + offset, narrow, count);
  } else {
    store(static_cast<T*>(to) + offset, pack, count);
  }
}

template <class T>
struct Spread {
  T mean, variance;
  WG_DEVICE T second() const { return variance + mean * mean; }
};

template <class T>
WG_INLINE Spread<T> spread_of(const Moments<T>& m) {
  return {m.mean, m.variance};
}

// The activation is a branch that the whole grid takes alike, not a template parameter, which
// would compile each kernel once for each. Relu in float32 is inlined; all else is one shared call.
inline constexpr int kRelu = 0;

template <class T>
static WG_DEVICE_CALL Moments<T> any_moments(int kind, T mu, T v, T parameter) {
  return with_activation(
      kind, [=](auto phi) { return activation_moments<decltype(phi)>(mu, v, parameter); });
}

template <class T>
static WG_DEVICE_CALL Spread<T> any_spread(int kind, T mu, T v, T parameter) {
  return with_activation(kind, [=](auto phi) {
    return spread_of(activation_moments<decltype(phi)>(mu, v, parameter));
  });
}

template <class T, int N>
WG_DEVICE bool is_ordinary_relu(const Activation& phi, Pack<T, N> v) {
  bool ordinary = is_single<T> && phi.kind == kRelu;
  WG_FOR(u, N) ordinary &= Ordinary::has_root(float(v[u]));
  return ordinary;
}

template <class T>
WG_DEVICE Moments<T> ordinary_relu(T mu, T v) {
  const auto m = activation_moments<Relu>(Ordinary(mu), Ordinary(v), Ordinary(0));
  return {m.mean.x,        m.variance.x,   m.mean_mu.x, m.mean_v.x,
          m.variance_mu.x, m.variance_v.x, m.slope_v.x};
}

template <class T, int N>
WG_DEVICE void moments(const Activation& phi, Pack<T, N> mu, Pack<T, N> v, Moments<T> (&m)[N]) {
  if (is_ordinary_relu(phi, v)) {
    WG_FOR(u, N) m[u] = ordinary_relu(mu[u], v[u]);
  } else {
    WG_FOR(u, N) m[u] = any_moments(phi.kind, mu[u], v[u], T(phi.parameter));
  }
}

// Without the derivatives.
template <class T, int N>
WG_DEVICE void moments(const Activation& phi, Pack<T, N> mu, Pack<T, N> v, Spread<T> (&m)[N]) {
  if (is_ordinary_relu(phi, v)) {
    WG_FOR(u, N) m[u] = spread_of(ordinary_relu(mu[u], v[u]));
  } else {
    WG_FOR(u, N) m[u] = any_spread(phi.kind, mu[u], v[u], T(phi.parameter));
  }
}

// The gradients of a pack's E[phi], Var[phi] and E[phi^2].
template <class T, int N = kPack<T>>
struct MomentGradient {
  Pack<T, N> mean{}, variance{}, second{};

  WG_DEVICE void store(const Moments<T> (&m)[N], Format format, StoredGradient to, Index offset,
                       int count) const {
    Pack<T, N> by_mu, by_v;
    WG_FOR(u, N) {
      const InputGradient<T> by = pull_back(m[u], mean[u], variance[u], second[u]);
      by_mu[u] = by.mu, by_v[u] = by.v;
    }
    store_as(format, to.mean, offset, by_mu, count);
    store_as(format, to.var, offset, by_v, count);
  }
};

}  // namespace wg::cuda
