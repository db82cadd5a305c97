// The primitives that the formulas are written in, for a float or a double on the host or a GPU.
// cpu/simd.h and cpu/simd_math.h give the same names for SIMD vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define WG_INLINE __host__ __device__ __forceinline__
#else
#define WG_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__) || (defined(__clang__) && !defined(__CUDACC__))
#define WG_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define WG_UNROLL
#else
#define WG_UNROLL _Pragma("GCC unroll 32")
#endif

// Unrolled on a GPU, where an array stays in registers only if its indices are constants.
#ifdef __CUDA_ARCH__
#define WG_DEVICE_UNROLL WG_UNROLL
#define WG_DEVICE_ROLLED _Pragma("unroll 1")
#else
#define WG_DEVICE_UNROLL
#define WG_DEVICE_ROLLED
#endif

namespace wg {

using Index = std::int64_t;

template <class V>
struct ScalarOf {
  using type = V;
};
template <class V>
using Scalar = typename ScalarOf<V>::type;
template <class V>
inline constexpr bool is_single = sizeof(Scalar<V>) == 4;
// As constants, since a GPU's code cannot call these functions.
template <class T>
inline constexpr T kEpsilon = std::numeric_limits<T>::epsilon();
template <class T>
inline constexpr T kLeastNormal = std::numeric_limits<T>::min();
template <class T>
inline constexpr T kLowest = std::numeric_limits<T>::lowest();
template <class T>
using IfReal = std::enable_if_t<std::is_floating_point_v<T>, T>;

WG_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class T>
WG_INLINE IfReal<T> select(bool mask, T a, T b) {
  return mask ? a : b;
}
template <class T>
WG_INLINE IfReal<T> nan_unless(bool mask, T x) {
  return mask ? x : T(NAN);
}
template <class T>
WG_INLINE IfReal<T> abs(T x) {
  return std::fabs(x);
}
template <class T>
WG_INLINE IfReal<T> sqrt(T x) {
  return std::sqrt(x);
}
template <class T>
WG_INLINE IfReal<T> exp(T x) {
  return std::exp(x);
}
template <class T>
WG_INLINE IfReal<T> expm1(T x) {
  return std::expm1(x);
}
template <class T>
WG_INLINE IfReal<T> log(T x) {
  return std::log(x);
}

template <class V>
struct SinCos {
  V sin, cos;
};
template <class T>
WG_INLINE SinCos<IfReal<T>> sincos(T x) {
  return {std::sin(x), std::cos(x)};
}

// Both return x when it is NaN.
template <class V>
WG_INLINE V at_most(V x, V limit) {
  return select(limit < x, limit, x);
}
template <class V>
WG_INLINE V at_least(V x, V limit) {
  return select(limit > x, limit, x);
}

template <class V>
WG_INLINE V square(V x) {
  return x * x;
}

// A polynomial, highest power first. A long one is two chains in x^2, which halves the wait.
template <class V, class... Rest>
WG_INLINE V horner(V x, double first, double second, Rest... rest) {
  if constexpr (sizeof...(rest) < 5) {
    V sum = V(first) * x + V(second);
    ((sum = sum * x + V(rest)), ...);
    return sum;
  } else {
    const V x2 = x * x;
    V odd = V(first), even = V(second), next = even;
    ((next = odd * x2 + V(rest), odd = even, even = next), ...);
    return odd * x + even;
  }
}

// log(1 + x): the second term restores what rounding 1 + x lost.
template <class V>
WG_INLINE V log_one_plus(V x) {
  const V sum = V(1) + x;
  return log(sum) + select(sum > V(0), (x - (sum - V(1))) / sum, V(0));
}

}  // namespace wg
