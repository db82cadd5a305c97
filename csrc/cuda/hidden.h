// The hidden units: reading them in any format, their moments, and writing their gradients.
#pragma once

#include "cuda/branchless.h"
#include "cuda/packs.h"

namespace wg::cuda {

// The activation is a branch that the whole grid takes alike, not a template parameter, which
// would compile each kernel once for each. Relu in float32 is inlined; all else is one shared call.
inline constexpr int kRelu = 0;

// The usual input, for which the main kernels are compiled a second time: relu in float32, on rows
// of whole, aligned packs. `var` may be one number for each row.
inline bool is_dense_relu(const StoredHidden& in) {
  const auto dense = [](const StoredHidden::Matrix& m) {
    return m.column_stride == 1 && m.row_stride % 4 == 0 &&
           reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0;
  };
  return in.activation.kind == kRelu && in.format == Format::kReal && in.units % 4 == 0 &&
         dense(in.mean) && (dense(in.var) || in.var.column_stride == 0);
}

// Calls f with `is_dense_relu`, as a constant.
template <class T, class F>
void with_density(const StoredHidden& in, F f) {
  if constexpr (is_single<T>) {
    if (is_dense_relu(in)) return f(std::true_type{});
  }
  f(std::false_type{});
}

// Walks over `mean` and `var`, and holds a pack of each as it lies in memory. Widening them is a
// separate step, so that a thread can ask for the next pair and go on computing while it arrives.
template <class T, int N = kPack<T>, bool DenseRelu = false>
class Reader {
  using Narrow = Pack<std::uint16_t, N>;
  Index row_, unit_;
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
  WG_DEVICE Reader(const StoredHidden& in, Index row, Index unit, int count)
      : row_(row), unit_(unit) {
    move(in, 0, 0, count);
  }
  WG_DEVICE void move(const StoredHidden& in, int rows, int units, int count) {
    row_ += rows, unit_ += units;
    mean_ = fetch(in.mean, in.format, row_, unit_, count);
    var_ = fetch(in.var, in.format, row_, unit_, count);
  }

  WG_DEVICE Pack<T, N> mean(const StoredHidden& in) const { return widen(mean_, in.format); }
  WG_DEVICE Pack<T, N> var(const StoredHidden& in) const { return widen(var_, in.format); }
};

template <int N>
class Reader<float, N, true> {
  using P = Pack<float, N>;
  const float *means_, *vars_;
  P mean_{}, var_;

  static WG_DEVICE Index offset(const StoredHidden::Matrix& m, Index row, Index unit) {
    return row * m.row_stride + (m.column_stride == 0 ? 0 : unit);
  }

 public:
  // `count` is N or 0. With 0, the packs stay as they were, which at first is N(0, 1).
  WG_DEVICE Reader(const StoredHidden& in, Index row, Index unit, int count)
      : means_(static_cast<const float*>(in.mean.data) + offset(in.mean, row, unit)),
        vars_(static_cast<const float*>(in.var.data) + offset(in.var, row, unit)) {
    WG_FOR(u, N) var_[u] = 1;
    move(in, 0, 0, count);
  }
  WG_DEVICE void move(const StoredHidden& in, int rows, int units, int count) {
    means_ += rows * in.mean.row_stride + units, vars_ += offset(in.var, rows, units);
    const bool wanted = count > 0, one_var = in.var.column_stride == 0;
    if (wanted) mean_ = *reinterpret_cast<const P*>(means_);
    if (wanted & one_var) var_[0] = *vars_;
    if (wanted & !one_var) var_ = *reinterpret_cast<const P*>(vars_);
  }

  WG_DEVICE P mean(const StoredHidden&) const { return mean_; }
  WG_DEVICE P var(const StoredHidden& in) const {
    P v;
    WG_FOR(u, N) v[u] = in.var.column_stride == 0 ? var_[0] : var_[u];
    return v;
  }
};

template <bool DenseRelu, class T, int N>
WG_DEVICE void store_as(Format format, void* to, Index offset, const Pack<T, N>& pack, int count) {
  if (!to) return;
  if constexpr (DenseRelu) {
    if (count > 0) store_whole(reinterpret_cast<Pack<T, N>*>(static_cast<T*>(to) + offset), pack);
  } else if (is_single<T> && format != Format::kReal) {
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

// M is Moments<T>, or Spread<T> for no derivatives.
template <class M, class T>
WG_DEVICE M kept(const Moments<T>& m) {
  if constexpr (std::is_same_v<M, Spread<T>>)
    return {m.mean, m.variance};
  else
    return m;
}

template <class M, class T>
static WG_DEVICE_CALL M any_moments(int kind, T mu, T v, T parameter) {
  return with_activation(
      kind, [=](auto phi) { return kept<M>(activation_moments<decltype(phi)>(mu, v, parameter)); });
}

// With `DenseRelu`, an infinite variance gives NaN, where otherwise it gives infinity.
template <bool DenseRelu = false, class M, class T, int N>
WG_DEVICE void moments(const Activation& phi, Pack<T, N> mu, Pack<T, N> v, M (&m)[N]) {
  bool inlined = is_single<T> && phi.kind == kRelu;
  WG_FOR(u, N) inlined &= v[u] != INFINITY;
  if (DenseRelu || inlined) {
    if constexpr (is_single<T>) WG_FOR(u, N) m[u] = kept<M>(branchless_relu(mu[u], v[u]));
  } else {
    WG_FOR(u, N) m[u] = any_moments<M>(phi.kind, mu[u], v[u], T(phi.parameter));
  }
}

template <class M, class T, int N, bool DenseRelu>
WG_DEVICE void moments(const StoredHidden& in, const Reader<T, N, DenseRelu>& pack, M (&m)[N]) {
  moments<DenseRelu>(in.activation, pack.mean(in), pack.var(in), m);
}

// The moments of the reader's packs, and its next move. The next packs arrive during the work on
// the outputs. With few of those, they are asked for sooner, at the cost of their registers.
template <int Outputs, class M, class T, int N, bool DenseRelu>
WG_DEVICE void take_moments(const StoredHidden& in, Reader<T, N, DenseRelu>& reader, M (&m)[N],
                            int rows, int units, int count) {
  const Pack<T, N> mu = reader.mean(in), v = reader.var(in);
  if constexpr (Outputs <= 4) reader.move(in, rows, units, count);
  moments<DenseRelu>(in.activation, mu, v, m);
  if constexpr (Outputs > 4) reader.move(in, rows, units, count);
}

// The gradients of a pack's E[phi], Var[phi] and E[phi^2].
template <class T, int N = kPack<T>>
struct MomentGradient {
  Pack<T, N> mean{}, variance{}, second{};

  template <bool DenseRelu = false>
  WG_DEVICE void store(const Moments<T> (&m)[N], Format format, StoredGradient to, Index offset,
                       int count) const {
    Pack<T, N> grad_mu, grad_v;
    WG_FOR(u, N) {
      const InputGradient<T> grad = pull_back(m[u], mean[u], variance[u], second[u]);
      grad_mu[u] = grad.mu, grad_v[u] = grad.v;
    }
    store_as<DenseRelu>(format, to.mean, offset, grad_mu, count);
    store_as<DenseRelu>(format, to.var, offset, grad_v, count);
  }
};

}  // namespace wg::cuda
