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

// The block's one object of this type, uninitialised.
template <class Storage>
WG_DEVICE Storage& shared() {
  __shared__ Storage storage;
  return storage;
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

WG_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The rest exists from sm_80 on, and runs only if `Queue::tensor_cores` is set.
#if __CUDA_ARCH__ >= 800
#define WG_SM80_ASM(...) asm(__VA_ARGS__)
#else
#define WG_SM80_ASM(...) __trap()
#endif

// Starts to copy 16 bytes from global to shared memory.
WG_DEVICE void start_copy(void* to, const void* from) {
  WG_SM80_ASM(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
      "l"(from) : "memory");
}
// Waits for this thread's copies.
WG_DEVICE void finish_copies() { WG_SM80_ASM("cp.async.wait_all;" :: : "memory"); }

// Two numbers rounded to bfloat16, the first in the low half.
WG_DEVICE unsigned to_bfloats(float low, float high) {
  unsigned word = 0;
  WG_SM80_ASM("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// c += a b for a whole warp, on words of one TF32 number or two bfloat16: see tensor_cores.h.
#define WG_MMA(shape_and_types)                                                                \
  WG_SM80_ASM("mma.sync.aligned." shape_and_types                                              \
              ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),       \
              "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
              "r"(b[0]), "r"(b[1]))
WG_DEVICE void mma_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  WG_MMA("m16n8k8.row.col.f32.tf32.tf32");
}
WG_DEVICE void mma_bfloat(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  WG_MMA("m16n8k16.row.col.f32.bf16.bf16");
}

}  // namespace wg::cuda
