// All that the kernels take from CUDA beyond its keywords, barriers and shuffles. The emulator in
// tests/cuda replaces this one file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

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

WG_DEVICE float from_half(std::uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
WG_DEVICE std::uint16_t to_half(float x) { return __half_as_ushort(__float2half_rn(x)); }
WG_DEVICE float from_bfloat(std::uint16_t bits) { return __uint_as_float(unsigned(bits) << 16); }
WG_DEVICE std::uint16_t to_bfloat(float x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }

}  // namespace wg::cuda
