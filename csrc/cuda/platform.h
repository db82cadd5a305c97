// All that the kernels take from CUDA beyond its keywords, barriers and shuffles. The emulator in
// tests/cuda replaces this one file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define WG_DEVICE __device__ __forceinline__
#define WG_DEVICE_CALL __device__ __noinline__
#define WG_ROLLED _Pragma("unroll 1")

namespace wg::cuda {

// From sm_100 on, the same source takes a few more registers.
#if __CUDA_ARCH__ >= 1000
inline constexpr bool kIsBlackwell = true;
#else
inline constexpr bool kIsBlackwell = false;
#endif

// The block's one object of this type, uninitialised.
template <class Storage>
WG_DEVICE Storage& shared() {
  __shared__ Storage storage;
  return storage;
}

// x, hidden from the compiler. What a loop computes from it is then not held in registers between
// the loop's turns.
WG_DEVICE int in_this_turn(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// One store to global memory. Given an assignment beside element-wise stores in another branch,
// nvcc merges the two, and keeps the narrow ones.
template <class P>
WG_DEVICE void store_whole(P* to, const P& value) {
  using Short = std::conditional_t<sizeof(P) == 4, unsigned, unsigned short>;
  using Words =
      std::conditional_t<sizeof(P) == 16, uint4, std::conditional_t<sizeof(P) == 8, uint2, Short>>;
  static_assert(sizeof(Words) == sizeof(P));
  Words words;
  memcpy(&words, &value, sizeof words);
  __stwb(reinterpret_cast<Words*>(to), words);
}

// These are good to one or two units in the last place, and only the root takes a
// subnormal number for more than zero.
WG_DEVICE float estimate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
WG_DEVICE float estimate_inverse_root(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

WG_DEVICE float estimate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WG_DEVICE float from_half(std::uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
WG_DEVICE std::uint16_t to_half(float x) { return __half_as_ushort(__float2half_rn(x)); }
WG_DEVICE float from_bfloat(std::uint16_t bits) { return __uint_as_float(unsigned(bits) << 16); }
WG_DEVICE std::uint16_t to_bfloat(float x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }

}  // namespace wg::cuda
