// exp, expm1, log and sincos on SIMD vectors, to a few units in the last place.
#pragma once

#include <limits>

#include "cpu/simd.h"

namespace wg {

template <class T>
inline constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
template <class T>
inline constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
// Adding this rounds to an integer, and leaves it in the low bits.
template <class T>
inline constexpr T kRounder = T(1.5) * T(BitsOf<T>(1) << kMantissa<T>);

// log 2 in two parts, the first short enough that its multiples are exact.
template <class T>
inline constexpr double kLog2High = is_single<T> ? 0x1.62ep-1 : 0x1.62e42feep-1;
template <class T>
inline constexpr double kLog2Low = is_single<T> ? 3.1946184945309415e-05 : 1.9082149292705877e-10;

// e^x = power * (1 + rest), for x <= 80. Where that would be subnormal, power is 0.
template <class T, int K>
struct Exponential {
  using V = Vec<T, K>;
  V power, rest;
  WG_INLINE explicit Exponential(V x) {
    x = at_least(x, V(-kBias<T> * kLog2));
    const V shifted = x * V(1 / kLog2) + V(kRounder<T> + kBias<T>);
    const V n = shifted - V(kRounder<T> + kBias<T>);
    const V r = x - n * V(kLog2High<T>) - n * V(kLog2Low<T>);
    WG_EACH(K) power.part[k] = Register<T>(Register<BitsOf<T>>(shifted.part[k]) << kMantissa<T>);
    rest = r + r * r * exp_polynomial(r);
  }
};

template <class T, int K>
WG_INLINE Vec<T, K> exp(Vec<T, K> x) {
  const Exponential<T, K> e(x);
  return e.power * e.rest + e.power;
}

template <class T, int K>
WG_INLINE Vec<T, K> expm1(Vec<T, K> x) {
  const Exponential<T, K> e(x);
  return e.power * e.rest + (e.power - Vec<T, K>(1));
}

// For a positive, finite, normal x only.
template <class T, int K>
WG_INLINE Vec<T, K> log(Vec<T, K> x) {
  using V = Vec<T, K>;
  using Bits = Register<BitsOf<T>>;
  const Bits one = Bits(V(1).part[0]), low = Bits(V(1 / kSqrt2).part[0]);
  V n, m;  // x = 2^n m, with m between 1 / sqrt 2 and sqrt 2
  WG_EACH(K) {
    const Bits exponent = (Bits(x.part[k]) + (one - low)) >> kMantissa<T>;
    m.part[k] = Register<T>(Bits(x.part[k]) + one - (exponent << kMantissa<T>));
    n.part[k] = Register<T>(exponent | Bits(V(kRounder<T>).part[0])) - (kRounder<T> + kBias<T>);
  }
  const V r = (m - V(1)) / (m + V(1)), r2 = r * r;
  return n * V(kLog2) + r * (V(2) + r2 * atanh_polynomial(r2));
}

template <class T>
__attribute__((noinline, cold)) void sincos_by_libm(const T* x, int count, T* sin, T* cos) {
  for (int i = 0; i < count; ++i) sin[i] = std::sin(x[i]), cos[i] = std::cos(x[i]);
}

template <class T, int K>
WG_INLINE SinCos<Vec<T, K>> sincos(Vec<T, K> x) {
  using V = Vec<T, K>;
  using Bits = Register<BitsOf<T>>;
  // Beyond this, multiples of the parts of pi / 2 below are no longer exact.
  if (__builtin_expect(any(abs(x) > V(is_single<T> ? 12800 : 1e6)), 0)) {
    T in[V::size], sin[V::size], cos[V::size];
    x.store(in);
    sincos_by_libm(in, V::size, sin, cos);
    return {V::load(sin), V::load(cos)};
  }
  const V shifted = x * V(2 / kPi) + V(kRounder<T>), n = shifted - V(kRounder<T>);
  const V r = x - n * V(is_single<T> ? 0x1.92p0 : 0x1.921fb544p0) -
              n * V(is_single<T> ? 0x1.fb4p-12 : 0x1.0b4611a6p-34) -
              n * V(is_single<T> ? 7.549789954891882e-08 : 2.0222662487959506e-21);
  const SinCos<V> near = sincos_near_zero(r);
  SinCos<V> out;
  WG_EACH(K) {
    const Bits quadrant = Bits(shifted.part[k]);
    const auto swap = (quadrant & 1) != 0;
    constexpr int kToSign = 8 * sizeof(T) - 2;
    out.sin.part[k] =
        Register<T>(Bits(swap ? near.cos.part[k] : near.sin.part[k]) ^ ((quadrant & 2) << kToSign));
    out.cos.part[k] = Register<T>(Bits(swap ? near.sin.part[k] : near.cos.part[k]) ^
                                  (((quadrant + 1) & 2) << kToSign));
  }
  return out;
}

}  // namespace wg
