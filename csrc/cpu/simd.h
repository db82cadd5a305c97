// SIMD vectors on the compiler's vector extensions: AVX-512, AVX2, SSE2 or NEON from one source.
//
// Vec<T, K> is K registers worked on together. The formulas are long chains of dependent
// operations, and interleaving several hides their latency.
#pragma once

#include <algorithm>
#include <cstring>

#include "math/philox.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define WG_EACH(K) \
  WG_UNROLL        \
  for (int k = 0; k < (K); ++k)

namespace wg {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes = kVectorBytes>
struct RegisterOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Register = typename RegisterOf<T, Bytes>::type;
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

// Copies go register by register. gcc copies a whole struct through memory in 16-byte pieces, and
// the next full load of it then stalls.
#define WG_COPIES(Type)                                \
  Type() = default;                                    \
  WG_INLINE Type(const Type& other) { *this = other; } \
  WG_INLINE Type& operator=(const Type& other) {       \
    WG_EACH(K) part[k] = other.part[k];                \
    return *this;                                      \
  }

template <class T, int K>
struct Mask {
  decltype(Register<T>{} < Register<T>{}) part[K];
  WG_COPIES(Mask)
  friend WG_INLINE Mask operator&(Mask a, const Mask& b) {
    WG_EACH(K) a.part[k] &= b.part[k];
    return a;
  }
};

#define WG_ARITHMETIC(Type, op)                              \
  friend WG_INLINE Type operator op(Type a, const Type& b) { \
    WG_EACH(K) a.part[k] = a.part[k] op b.part[k];           \
    return a;                                                \
  }
#define WG_COMPARISON(op)                                               \
  friend WG_INLINE Mask<T, K> operator op(const Vec& a, const Vec& b) { \
    Mask<T, K> out;                                                     \
    WG_EACH(K) out.part[k] = a.part[k] op b.part[k];                    \
    return out;                                                         \
  }

template <class T, int K = 1>
struct Vec {
  static constexpr int size = K * kLanes<T>;
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  Register<T> part[K];

  WG_COPIES(Vec)
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  WG_INLINE explicit Vec(Number x) {
    WG_EACH(K) part[k] = T(x) - Register<T>{};
  }
  static WG_INLINE Vec load(const T* from) {
    Vec out;
    WG_EACH(K) out.part[k] = *reinterpret_cast<const Unaligned*>(from + k * kLanes<T>);
    return out;
  }
  WG_INLINE void store(T* to) const {
    WG_EACH(K) * reinterpret_cast<Unaligned*>(to + k * kLanes<T>) = part[k];
  }
  // 0, 1, 2, ...
  static WG_INLINE Vec ramp() {
    Vec out;
    WG_EACH(K) WG_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) out.part[k][i] = T(k * kLanes<T> + i);
    return out;
  }

  // clang-format off
  WG_ARITHMETIC(Vec, +) WG_ARITHMETIC(Vec, -) WG_ARITHMETIC(Vec, *) WG_ARITHMETIC(Vec, /)
  WG_COMPARISON(<) WG_COMPARISON(<=) WG_COMPARISON(>) WG_COMPARISON(>=) WG_COMPARISON(==)
  // clang-format on
};

template <class T, int K>
struct ScalarOf<Vec<T, K>> {
  using type = T;
};

// What the formulas run on. Tiles are padded to a whole number of these.
template <class T>
using Wide = Vec<T, 2>;

template <class T, int K>
WG_INLINE Vec<T, K> operator-(Vec<T, K> x) {
  WG_EACH(K) x.part[k] = -x.part[k];
  return x;
}

template <class T, int K>
WG_INLINE Vec<T, K> select(const Mask<T, K>& mask, Vec<T, K> a, const Vec<T, K>& b) {
  WG_EACH(K) a.part[k] = mask.part[k] ? a.part[k] : b.part[k];
  return a;
}

// All ones is a NaN.
template <class T, int K>
WG_INLINE Vec<T, K> nan_unless(const Mask<T, K>& mask, Vec<T, K> x) {
  using Bits = Register<BitsOf<T>>;
  WG_EACH(K) x.part[k] = Register<T>(Bits(x.part[k]) | ~Bits(mask.part[k]));
  return x;
}

template <class T, int K>
WG_INLINE Vec<T, K> abs(Vec<T, K> x) {
  using Bits = Register<BitsOf<T>>;
  WG_EACH(K) x.part[k] = Register<T>(Bits(x.part[k]) & (~BitsOf<T>(0) >> 1));
  return x;
}

#if defined(__AVX512F__)
#define WG_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define WG_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define WG_X86(name) _mm_##name
#endif

#ifdef WG_X86
// These instructions return their second operand when one is NaN.
#define WG_LIMIT(name, instruction)                                     \
  template <class T, int K>                                             \
  WG_INLINE Vec<T, K> name(Vec<T, K> x, Vec<T, K> limit) {              \
    WG_EACH(K) {                                                        \
      if constexpr (is_single<T>)                                       \
        x.part[k] = WG_X86(instruction##_ps)(limit.part[k], x.part[k]); \
      else                                                              \
        x.part[k] = WG_X86(instruction##_pd)(limit.part[k], x.part[k]); \
    }                                                                   \
    return x;                                                           \
  }
WG_LIMIT(at_most, min)
WG_LIMIT(at_least, max)
#endif

template <class T, int K>
WG_INLINE Vec<T, K> sqrt(Vec<T, K> x) {
  WG_EACH(K) {
#ifdef WG_X86
    if constexpr (is_single<T>)
      x.part[k] = WG_X86(sqrt_ps)(x.part[k]);
    else
      x.part[k] = WG_X86(sqrt_pd)(x.part[k]);
#else
    WG_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) x.part[k][i] = std::sqrt(x.part[k][i]);
#endif
  }
  return x;
}

template <class T, int Bytes>
WG_INLINE T fold(Register<T, Bytes> x) {
  if constexpr (Bytes == 16) {
    if constexpr (is_single<T>)
      return (x[0] + x[2]) + (x[1] + x[3]);
    else
      return x[0] + x[1];
  } else {
    Register<T, Bytes / 2> half[2];
    std::memcpy(half, &x, Bytes);
    return fold<T, Bytes / 2>(half[0] + half[1]);
  }
}

template <class T, int K>
WG_INLINE T sum(Vec<T, K> x) {
  WG_EACH(K - 1) x.part[0] += x.part[k + 1];
  return fold<T, kVectorBytes>(x.part[0]);
}

template <class T, int Bytes>
WG_INLINE T highest_lane(Register<T, Bytes> x) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return std::max(x[0], x[1]);
  } else {
    Register<T, Bytes / 2> half[2];
    std::memcpy(half, &x, Bytes);
    return highest_lane<T, Bytes / 2>(half[1] > half[0] ? half[1] : half[0]);
  }
}

template <class T, int K>
WG_INLINE T highest(Vec<T, K> x) {
  WG_EACH(K - 1) x.part[0] = x.part[k + 1] > x.part[0] ? x.part[k + 1] : x.part[0];
  return highest_lane<T, kVectorBytes>(x.part[0]);
}

// The sums of four vectors, each to the bit what `sum` gives.
template <class T>
WG_INLINE Register<T, 4 * sizeof(T)> four_sums(Vec<T> a, Vec<T> b, Vec<T> c, Vec<T> d) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (is_single<T>) {
    const auto halves = [](__m256 x, __m256 y) {
      return _mm256_blend_ps(x, y, 0xf0) + _mm256_permute2f128_ps(x, y, 0x21);
    };
    const __m256 ac = halves(a.part[0], c.part[0]), bd = halves(b.part[0], d.part[0]);
    const __m256 mixed = _mm256_unpacklo_ps(ac, bd) + _mm256_unpackhi_ps(ac, bd);
    const __m128 low = _mm256_castps256_ps128(mixed), high = _mm256_extractf128_ps(mixed, 1);
    return _mm_movelh_ps(low, high) + _mm_movehl_ps(high, low);
  }
#endif
  return Register<T, 4 * sizeof(T)>{sum(a), sum(b), sum(c), sum(d)};
}

template <class T, int K>
WG_INLINE bool any(Mask<T, K> mask) {
  WG_EACH(K - 1) mask.part[0] |= mask.part[k + 1];
#if defined(WG_X86) && !defined(__AVX512F__)
  return WG_X86(movemask_ps)(Register<float>(mask.part[0])) != 0;
#else
  return fold<T, kVectorBytes>(mask.part[0] ? T(1) - Register<T>{} : Register<T>{}) > 0;
#endif
}

// Stops the compiler from loading x afresh for each use, which would make the loads the limit.
template <class T>
WG_INLINE void keep_in_register([[maybe_unused]] Vec<T>& x) {
#ifdef WG_X86
  asm("" : "+v"(x.part[0]));
#endif
}

// As many 32-bit words as Vec<T, K> has lanes.
template <class T, int K>
struct Words {
  using Part = Register<std::uint32_t, kLanes<T> * 4>;
  Part part[K];

  WG_COPIES(Words)
  WG_INLINE explicit Words(std::uint32_t x) { WG_EACH(K) part[k] = x + Part{}; }
  static WG_INLINE Words ramp(Index first) {
    Words out;
    WG_EACH(K) WG_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) out.part[k][i] = k * kLanes<T> + i;
    return out + Words(std::uint32_t(first));
  }
  friend WG_INLINE Words operator>>(Words a, int bits) {
    WG_EACH(K) a.part[k] >>= bits;
    return a;
  }
  // clang-format off
  WG_ARITHMETIC(Words, +) WG_ARITHMETIC(Words, -) WG_ARITHMETIC(Words, *) WG_ARITHMETIC(Words, ^)
  // clang-format on
};
template <class T>
using WideWords = Words<T, 2>;

template <class T, int K>
WG_INLINE Product<Words<T, K>> multiply_wide(const Words<T, K>& a, std::uint32_t b) {
  using Part = typename Words<T, K>::Part;
  Product<Words<T, K>> out;
  WG_EACH(K) {
#ifdef WG_X86
    if constexpr (is_single<T>) {  // the instruction multiplies the even lanes only
      using Long = Register<std::uint64_t>;
      using Raw = Register<long long>;
      const Raw factor = Raw(b + Part{});
      const Long even = Long(WG_X86(mul_epu32)(Raw(a.part[k]), factor));
      const Long odd = Long(WG_X86(mul_epu32)(Raw(Long(a.part[k]) >> 32), factor));
#if defined(__AVX2__) && !defined(__AVX512F__)
      out.high.part[k] =
          Part(_mm256_blend_epi32(_mm256_shuffle_epi32(Raw(even), 0xf5), Raw(odd), 0xaa));
#else
      const auto is_odd = (Words<T, 1>::ramp(0).part[0] & 1) != 0;
      out.high.part[k] = is_odd ? Part(odd) : Part(even >> 32);
#endif
      out.low.part[k] = a.part[k] * b;
      continue;
    }
#endif
    const auto product =
        __builtin_convertvector(a.part[k], Register<std::uint64_t, kLanes<T> * 8>) * b;
    out.high.part[k] = __builtin_convertvector(product >> 32, Part);
    out.low.part[k] = a.part[k] * b;
  }
  return out;
}

template <class T, int K>
WG_INLINE Vec<T, K> from_word(const Words<T, K>& word, Vec<T, K> out) {
  using Signed = Register<std::int32_t, kLanes<T> * 4>;  // before AVX-512, only these convert
  WG_EACH(K) {
    out.part[k] = __builtin_convertvector(Signed(word.part[k] >> 16), Register<T>) * T(65536) +
                  __builtin_convertvector(Signed(word.part[k] & 0xffff), Register<T>);
  }
  return out;
}

}  // namespace wg
