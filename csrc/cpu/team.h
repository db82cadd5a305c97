// The Team of math/team.h on a CPU: one vector.
#pragma once

#include "cpu/products.h"

namespace wg::cpu {

// `count` numbers, fewer than a vector's, and then `other`.
template <class T, int K>
WG_INLINE Vec<T, K> load_first(const T* from, Index count, Vec<T, K> other) {
#ifdef __AVX512F__
  WG_EACH(K) {
    const unsigned mask = ((std::uint64_t(1) << count) - 1) >> (k * kLanes<T>);
    if constexpr (is_single<T>)
      other.part[k] = _mm512_mask_loadu_ps(other.part[k], __mmask16(mask), from + k * kLanes<T>);
    else
      other.part[k] = _mm512_mask_loadu_pd(other.part[k], __mmask8(mask), from + k * kLanes<T>);
  }
  return other;
#else
  T lanes[Vec<T, K>::size];
  other.store(lanes);
  std::copy_n(from, count, lanes);
  return Vec<T, K>::load(lanes);
#endif
}

template <class T, int K>
WG_INLINE void store_first(Vec<T, K> x, Index count, T* to) {
#ifdef __AVX512F__
  WG_EACH(K) {
    const unsigned mask = ((std::uint64_t(1) << count) - 1) >> (k * kLanes<T>);
    if constexpr (is_single<T>)
      _mm512_mask_storeu_ps(to + k * kLanes<T>, __mmask16(mask), x.part[k]);
    else
      _mm512_mask_storeu_pd(to + k * kLanes<T>, __mmask8(mask), x.part[k]);
  }
#else
  T lanes[Vec<T, K>::size];
  x.store(lanes);
  std::copy_n(lanes, count, to);
#endif
}

template <class T, int K>
struct VectorTeam {
  using V = Vec<T, K>;
  static constexpr Index kSize = V::size;

  template <class F>
  static WG_INLINE void each(Index count, F f) {
    for (Index first = 0; first < count; first += kSize) f(first);
  }
  template <class F>
  static WG_INLINE void each_row(Index count, F f) {
    for (Index item = 0; item < count; ++item) f(item);
  }
  template <class F>
  static WG_INLINE void each_item(Index count, F f) {
    each_row(count, f);
  }
  template <class F>
  static WG_INLINE void each_in_row(Index count, F f) {
    each_row(count, f);
  }

  static WG_INLINE V index(Index first) { return V::ramp() + V(first); }
  static WG_INLINE V load(const T* at) { return V::load(at); }
  static WG_INLINE void store(T* at, V x) { x.store(at); }
  static WG_INLINE V read(const T* row, Index first, Index count, T other) {
    if (first + kSize <= count) return V::load(row + first);
    return load_first(row + first, count - first, V(other));
  }
  static WG_INLINE void write(T* row, Index first, Index count, V x) {
    if (first + kSize <= count) return x.store(row + first);
    store_first(x, count - first, row + first);
  }
  static WG_INLINE V gather(const T* row, const std::int32_t* list, Index first, Index count) {
    V out(row[0]);
#ifdef __AVX512F__
    if constexpr (is_single<T> && K == 1) {
      const __mmask16 mask = count - first < kSize ? (1 << (count - first)) - 1 : 0xffff;
      const __m512i places = _mm512_maskz_loadu_epi32(mask, list + first);
      out.part[0] = _mm512_mask_i32gather_ps(out.part[0], mask, places, row, 4);
      return out;
    }
#endif
    T lanes[kSize];
    out.store(lanes);
    for (Index i = first; i < std::min(first + kSize, count); ++i) lanes[i - first] = row[list[i]];
    return V::load(lanes);
  }

  static WG_INLINE T sum(V x) { return wg::sum(x); }
  static WG_INLINE T highest(V x) { return wg::highest(x); }
  static WG_INLINE V sum_warps(V x) { return x; }
  static WG_INLINE V highest_warps(V x) { return x; }
  static WG_INLINE bool is_first_lane() { return true; }
  static WG_INLINE void wait() {}

  // It may write a vector's worth past the list's end.
  static WG_INLINE Index collect(const Mask<T, K>& mask, Index first, std::int32_t* list) {
#ifdef __AVX512F__
    if constexpr (is_single<T> && K == 1) {
      const __mmask16 bits = _mm512_movepi32_mask(__m512i(mask.part[0]));
      const __m512i items = __m512i(Words<T, 1>::ramp(first).part[0]);
      _mm512_storeu_si512(list, _mm512_maskz_compress_epi32(bits, items));
      return __builtin_popcount(bits);
    }
#endif
    if (!any(mask)) return 0;
    Index count = 0;
    for (int i = 0; i < kSize; ++i) {
      list[count] = std::int32_t(first + i);
      count += mask.part[i / kLanes<T>][i % kLanes<T>] != 0;
    }
    return count;
  }

  static void multiply(const View<T>& c, Index rows, Index depth, Block<const T> b, Index width,
                       Block<T> out) {
    set_product(c, rows, depth, b, width, out);
  }
  static void add_dots(Block<const T> a, Index rows, Block<const T> b, Index columns, Index width,
                       Block<T> out) {
    cpu::add_dots(a, rows, b, columns, width, out.data, out.stride);
  }
};

}  // namespace wg::cpu
