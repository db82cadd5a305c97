// All that the kernels take from CUDA beyond its keywords, barriers and shuffles. The emulator in
// tests/cuda replaces this one file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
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

template <class P>
WG_DEVICE P load_whole(const P* from) {
#if WG_HINT
  P value;
  if constexpr (sizeof(P) == 16) {
    uint4 w;
    asm("ld.global.nc.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
        : "l"(from));
    memcpy(&value, &w, 16);
  } else if constexpr (sizeof(P) == 8) {
    uint2 w;
    asm("ld.global.nc.L2::256B.v2.u32 {%0,%1}, [%2];" : "=r"(w.x), "=r"(w.y) : "l"(from));
    memcpy(&value, &w, 8);
  } else
    value = *from;
  return value;
#else
  return *from;
#endif
}

// Starts a copy from global to shared memory that takes no register. `finish_copies` waits for
// this thread's own.
template <class P>
WG_DEVICE void copy_later(P* to, const P* from) {
  __pipeline_memcpy_async(to, from, sizeof(P));
}
WG_DEVICE void finish_copies() { __pipeline_commit(), __pipeline_wait_prior(0); }

// c += a b on the tensor cores, for matrices of 16 x 8 and 8 x 8 that the warp's lanes share out
// as PTX's mma.m16n8k8 lays down. It reads 11 bits of each factor, and rounds sums towards zero.
WG_DEVICE void multiply_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
#else
  __trap();
#endif
}

// The bits of x that such a product reads.
WG_DEVICE float tf32_part(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000u); }

// Whether the kernel was compiled with those products, and the current GPU runs them several
// times as fast as float32. That holds for the A100, H100 and B200, and not for their smaller kin.
template <class Kernel>
bool has_fast_tf32(Kernel kernel) {
  int device = 0, major = 0, minor = 0;
  cudaFuncAttributes compiled{};
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  const bool is_large = major == 9 || major == 10 || (major == 8 && minor == 0);
  return is_large && cudaFuncGetAttributes(&compiled, kernel) == cudaSuccess &&
         compiled.ptxVersion >= 80;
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
