// The hidden units: reading them in any format, their moments, and writing their gradients.
#pragma once

#include "cuda/branchless.h"
#include "cuda/packs.h"

namespace wg::cuda {

// The activation is a branch that the whole grid takes alike, not a template parameter, which
// would compile each kernel once for each. Relu in float32 is inlined; all else is one shared call.
inline constexpr int kRelu = 0;

// The main kernels are compiled again for the usual input: relu on rows of whole, aligned packs,
// in float32 or in either 16-bit format. `var` may be one number for each row.
enum class Input { kAny, kDenseRelu, kDenseRelu16 };

inline Input input_of(const StoredHidden& in) {
  const bool narrow = in.format != Format::kReal;
  const auto dense = [=](const StoredHidden::Matrix& m) {
    return m.column_stride == 1 && m.row_stride % 4 == 0 &&
           reinterpret_cast<std::uintptr_t>(m.data) % (narrow ? 8 : 16) == 0;
  };
  const bool usual = in.activation.kind == kRelu && in.units % 4 == 0 && dense(in.mean) &&
                     (dense(in.var) || in.var.column_stride == 0);
  return !usual ? Input::kAny : narrow ? Input::kDenseRelu16 : Input::kDenseRelu;
}

template <Input Kind>
using InputConstant = std::integral_constant<Input, Kind>;

// Calls f with the kind of input, as a constant.
template <class T, class F>
void with_input(const StoredHidden& in, F f) {
  if constexpr (is_single<T>) {
    if (input_of(in) == Input::kDenseRelu) return f(InputConstant<Input::kDenseRelu>{});
    if (input_of(in) == Input::kDenseRelu16) return f(InputConstant<Input::kDenseRelu16>{});
  }
  f(InputConstant<Input::kAny>{});
}

// Pairs of 16-bit numbers stay whole words until they are used.
template <int N>
using Words = Pack<std::uint32_t, (N + 1) / 2>;

template <int N>
WG_DEVICE Pack<float, N> widened(const Words<N>& words, Format format) {
  Pack<float, N> wide;
  WG_FOR(u, N) {
    const auto bits = std::uint16_t(words[u / 2] >> u % 2 * 16);
    wide[u] = format == Format::kHalf ? from_half(bits) : from_bfloat(bits);
  }
  return wide;
}

// Walks over `mean` and `var`, and holds a pack of each as it lies in memory. Widening them is a
// separate step, so that a thread can ask for the next pair and go on computing while it arrives.
template <class T, int N>
class StridedReader {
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
    if (is_one_load<N>(view, first, count)) {
      const auto words = *reinterpret_cast<const Words<N>*>(first);
      memcpy(&bits, &words, sizeof words);
    } else {
      const Narrow narrow = gather<N>(view, first, count);
      memcpy(&bits, &narrow, sizeof narrow);
    }
    return bits;
  }

  static WG_DEVICE Pack<T, N> widen(Pack<T, N> bits, Format format) {
    if constexpr (is_single<T>) {
      Words<N> words;
      memcpy(&words, &bits, sizeof words);
      if (format != Format::kReal) return widened<N>(words, format);
    }
    return bits;
  }

 public:
  // Past `count`, the units are N(0, 0), whose moments and derivatives are finite.
  WG_DEVICE StridedReader(const StoredHidden& in, Index row, Index unit, int count)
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

// The same for dense input.
template <int N, Input Kind>
class DenseReader {
  static constexpr bool kNarrow = Kind == Input::kDenseRelu16;
  using Element = std::conditional_t<kNarrow, std::uint16_t, float>;
  using Stored = std::conditional_t<kNarrow, Words<N>, Pack<float, N>>;
  const Element *means_, *vars_;
  Stored mean_{}, var_{};

  static WG_DEVICE Index offset(const StoredHidden::Matrix& m, Index row, Index unit) {
    return row * m.row_stride + (m.column_stride == 0 ? 0 : unit);
  }
  static WG_DEVICE Pack<float, N> widen(const Stored& stored, Format format) {
    if constexpr (kNarrow)
      return widened<N>(stored, format);
    else
      return stored;
  }

 public:
  // `count` is N or 0. With 0, the packs stay as they were, which at first is zero.
  WG_DEVICE DenseReader(const StoredHidden& in, Index row, Index unit, int count)
      : means_(static_cast<const Element*>(in.mean.data) + offset(in.mean, row, unit)),
        vars_(static_cast<const Element*>(in.var.data) + offset(in.var, row, unit)) {
    move(in, 0, 0, count);
  }
  WG_DEVICE void move(const StoredHidden& in, int rows, int units, int count) {
    means_ += rows * in.mean.row_stride + units, vars_ += offset(in.var, rows, units);
    const bool wanted = count > 0, one_var = in.var.column_stride == 0;
    if (wanted) mean_ = *reinterpret_cast<const Stored*>(means_);
    if (wanted & one_var) var_[0] = *vars_;
    if (wanted & !one_var) var_ = *reinterpret_cast<const Stored*>(vars_);
  }

  WG_DEVICE Pack<float, N> mean(const StoredHidden& in) const { return widen(mean_, in.format); }
  WG_DEVICE Pack<float, N> var(const StoredHidden& in) const {
    Pack<float, N> v = widen(var_, in.format);
    WG_FOR(u, N) v[u] = in.var.column_stride == 0 ? v[0] : v[u];
    return v;
  }
};

template <class T, int N = kPack<T>, Input Kind = Input::kAny>
using Reader = std::conditional_t<Kind == Input::kAny, StridedReader<T, N>, DenseReader<N, Kind>>;

template <Input Kind, class T, int N>
WG_DEVICE void store_as(Format format, void* to, Index offset, const Pack<T, N>& pack, int count) {
  const auto write = [&]<class S>(const Pack<S, N>& values) {
    S* first = static_cast<S*>(to) + offset;
    if constexpr (Kind == Input::kAny)
      store(first, values, count);
    else if (count > 0)
      store_whole(reinterpret_cast<Pack<S, N>*>(first), values);
  };
  if (!to) return;
  const bool narrow =
      Kind == Input::kAny ? is_single<T> && format != Format::kReal : Kind == Input::kDenseRelu16;
  Pack<std::uint16_t, N> rounded;
  if (narrow) WG_FOR(u, N) {
      rounded[u] = format == Format::kHalf ? to_half(float(pack[u])) : to_bfloat(float(pack[u]));
    }
  narrow ? write(rounded) : write(pack);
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
static WG_DEVICE_CALL M any_moments(int kind, T mu, T v, Parameters<T> parameters) {
  return with_activation(kind, [=](auto phi) {
    return kept<M>(activation_moments<decltype(phi)>(mu, v, parameters));
  });
}

// For dense input, an infinite variance gives NaN, where otherwise it gives infinity. `OneCall`
// makes the calls in a loop, which takes a few more instructions and fewer registers.
template <Input Kind = Input::kAny, bool OneCall = false, class M, class T, int N>
WG_DEVICE void moments(const Activation& phi, Pack<T, N> mu, Pack<T, N> v, M (&m)[N]) {
  bool inlined = is_single<T> && phi.kind == kRelu;
  WG_FOR(u, N) inlined &= v[u] != INFINITY;
  if (Kind != Input::kAny || inlined) {
    if constexpr (is_single<T>) WG_FOR(u, N) m[u] = kept<M>(branchless_relu(mu[u], v[u]));
  } else if constexpr (OneCall) {
    WG_FOR(u, N) m[u] = {};
    WG_ROLLED
    for (int done = 0; done < N; ++done) {
      const M last = any_moments<M>(phi.kind, mu[0], v[0], phi.parameters.as<T>());
      WG_FOR(u, N - 1) m[u] = m[u + 1], mu[u] = mu[u + 1], v[u] = v[u + 1];
      m[N - 1] = last;
    }
  } else {
    WG_FOR(u, N) m[u] = any_moments<M>(phi.kind, mu[u], v[u], phi.parameters.as<T>());
  }
}

template <Input Kind = Input::kAny, class M, class AnyReader, int N>
WG_DEVICE void moments(const StoredHidden& in, const AnyReader& reader, M (&m)[N]) {
  moments<Kind>(in.activation, reader.mean(in), reader.var(in), m);
}

// The moments of the reader's packs, and its next move. The next packs arrive during the work on
// the outputs. With few of those, they are asked for sooner, at the cost of their registers.
template <int Outputs, Input Kind, class M, class AnyReader, int N>
WG_DEVICE void take_moments(const StoredHidden& in, AnyReader& reader, M (&m)[N], int rows,
                            int units, int count) {
  const auto mu = reader.mean(in), v = reader.var(in);
  if constexpr (Outputs <= 4) reader.move(in, rows, units, count);
  moments<Kind, (Outputs > 10 && kIsBlackwell)>(in.activation, mu, v, m);
  if constexpr (Outputs > 4) reader.move(in, rows, units, count);
}

// The gradients of a pack's E[phi], Var[phi] and E[phi^2].
template <class T, int N = kPack<T>>
struct MomentGradient {
  Pack<T, N> mean{}, variance{}, second{};

  template <Input Kind = Input::kAny>
  WG_DEVICE void store(const Moments<T> (&m)[N], Format format, StoredGradient to, Index offset,
                       int count) const {
    Pack<T, N> grad_mu, grad_v;
    WG_FOR(u, N) {
      const InputGradient<T> grad = pull_back(m[u], mean[u], variance[u], second[u]);
      grad_mu[u] = grad.mu, grad_v[u] = grad.v;
    }
    store_as<Kind>(format, to.mean, offset, grad_mu, count);
    store_as<Kind>(format, to.var, offset, grad_v, count);
  }
};

}  // namespace wg::cuda
