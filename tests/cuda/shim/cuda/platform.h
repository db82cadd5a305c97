// Stands in for csrc/cuda/platform.h, so that a host compiler builds the kernels as they are.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#define __global__
#define __launch_bounds__(...)
#define WG_DEVICE inline
#define WG_DEVICE_CALL
#define WG_ROLLED

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

// Defined in runtime.cpp.
namespace shim {

dim3 thread_index();
dim3 block_index();
void barrier();
std::uint64_t exchange(unsigned mask, std::uint64_t bits, unsigned from_lane);
void* shared_memory(const void* key, std::size_t bytes);
bool run_grid(unsigned blocks, unsigned threads, void (*body)(void*), void* context);
// Runs blocks, and threads between barriers, from the last to the first.
void set_reversed(bool reversed);
// Appends the address to the file that SHIM_LAUNCHES names, if any.
void record_launch(const void* kernel);

}  // namespace shim

#define threadIdx (::shim::thread_index())
#define blockIdx (::shim::block_index())

inline void __syncthreads() { shim::barrier(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shim::exchange(mask, bits, lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int gap) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ gap);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096);
  shim::record_launch(reinterpret_cast<const void*>(kernel));
  const std::tuple<Parameters...> parameters(arguments...);
  auto call = [&] { std::apply(kernel, parameters); };
  const auto body = [](void* f) { (*static_cast<decltype(call)*>(f))(); };
  return shim::run_grid(config->gridDim.x, config->blockDim.x, body, &call)
             ? cudaSuccess
             : cudaErrorInvalidConfiguration;
}

namespace wg::cuda {

inline constexpr bool kIsBlackwell = false;

template <class Storage>
Storage& shared() {
  static_assert(sizeof(Storage) <= 48 << 10);
  static char key;
  return *static_cast<Storage*>(shim::shared_memory(&key, sizeof(Storage)));
}

inline int in_this_turn(int x) { return x; }

template <class P>
void store_whole(P* to, const P& value) {
  *to = value;
}

template <class To, class From>
To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}

// Far coarser than a GPU's, so that a result that skips the Newton step fails.
inline float estimate_reciprocal(float x) { return 1.0001f / (std::fabs(x) < 0x1p-126f ? 0 : x); }
inline float estimate_inverse_root(float x) { return 1.0001f / std::sqrt(x); }
inline float estimate_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float from_half(std::uint16_t bits) { return float(same_bits<_Float16>(bits)); }
inline std::uint16_t to_half(float x) { return same_bits<std::uint16_t>(_Float16(x)); }
inline float from_bfloat(std::uint16_t bits) { return same_bits<float>(unsigned(bits) << 16); }
inline std::uint16_t to_bfloat(float x) {
  const auto bits = same_bits<std::uint32_t>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

}  // namespace wg::cuda
