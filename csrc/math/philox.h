// Philox4x32-10 (Salmon et al. 2011), and the layout of this package's draws on it.
//
// The key is the seed. The counter is (unit, example, draw / 4, stream), and its four words
// become four successive draws. A draw so depends on no batch, thread, rank or SIMD width.
// Saved priors rest on this layout: it is generator version 1, and must not change.
#pragma once

#include "math/normal.h"

namespace wg {

inline constexpr std::uint32_t kLatticeStream = 0;

template <class U>
struct Product {
  U high, low;
};

WG_INLINE Product<std::uint32_t> multiply_wide(std::uint32_t a, std::uint32_t b) {
  const std::uint64_t product = std::uint64_t(a) * b;
  return {std::uint32_t(product >> 32), std::uint32_t(product)};
}

template <class U>
struct Four {
  U at[4];
};

template <class U>
WG_INLINE Four<U> philox(std::uint64_t seed, U c0, U c1, U c2, U c3) {
  std::uint32_t k0 = std::uint32_t(seed), k1 = std::uint32_t(seed >> 32);
  WG_UNROLL
  for (int round = 0; round < 10; ++round) {
    const Product<U> a = multiply_wide(c0, 0xD2511F53u), b = multiply_wide(c2, 0xCD9E8D57u);
    c0 = b.high ^ c1 ^ U(k0), c1 = b.low;
    c2 = a.high ^ c3 ^ U(k1), c3 = a.low;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return {{c0, c1, c2, c3}};
}

template <class T>
WG_INLINE IfReal<T> from_word(std::uint32_t word, T) {
  return T(word);
}

// The middle of the word's cell of (0, 1).
template <class V, class U>
WG_INLINE V uniform(U word) {
  return from_word(word, V(0)) * V(0x1p-32) + V(0x1p-33);
}

// Sine and cosine for |r| <= pi / 4.
template <class V>
WG_INLINE SinCos<V> sincos_near_zero(V r) {
  const V r2 = r * r;
  return {r + r * r2 * sin_polynomial(r2), V(1) + r2 * cos_polynomial(r2)};
}

// Box-Muller makes two normals from two words: a radius times a cosine and a sine.
template <class V, class U>
WG_INLINE V normal_radius(U word) {
  return sqrt(V(-2) * log(uniform<V>(word)));
}

// The angle is 2 pi (u - 1/2), reached by doubling a quarter of it twice.
template <class V, class U>
WG_INLINE SinCos<V> normal_direction(U word) {
  const auto [s, c] = sincos_near_zero(V(kPi / 2) * (uniform<V>(word) - V(0.5)));
  const V half_sin = V(2) * s * c, half_cos = (c - s) * (c + s);
  return {V(2) * half_sin * half_cos, (half_cos - half_sin) * (half_cos + half_sin)};
}

template <class V, class U>
WG_INLINE Four<V> standard_normals(const Four<U>& words) {
  Four<V> out;
  WG_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const V radius = normal_radius<V>(words.at[i]);
    const SinCos<V> direction = normal_direction<V>(words.at[i + 1]);
    out.at[i] = radius * direction.cos, out.at[i + 1] = radius * direction.sin;
  }
  return out;
}

}  // namespace wg
