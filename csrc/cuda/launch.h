// Launch geometry: how work is cut into blocks, and how blocks reach the GPU.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"
#include "cuda/platform.h"

namespace wg::cuda {

inline constexpr int kWarp = 32;

// A kernel with `__launch_bounds__(threads, 1)` may take all the registers that it needs. Without
// the 1, ptxas spills a few to fit another block on the multiprocessor.

// A kernel's first parameter. More blocks than one grid holds go out as several launches.
struct Grid {
  Index first, blocks;
  WG_DEVICE Index block() const { return first + blockIdx.x; }
};

template <class... Parameters, class... Arguments>
void launch(const Queue& queue, void (*kernel)(Grid, Parameters...), Index blocks, int threads,
            const Arguments&... arguments) {
  for (Index first = 0; first < blocks; first += queue.grid_limit) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(unsigned(std::min(queue.grid_limit, blocks - first)));
    config.blockDim = dim3(unsigned(threads));
    config.stream = static_cast<cudaStream_t>(queue.stream);
    const cudaError_t status =
        cudaLaunchKernelEx(&config, kernel, Grid{first, blocks}, arguments...);
    if (status != cudaSuccess) {
      throw std::runtime_error(std::string("a widegauss kernel failed to launch: ") +
                               cudaGetErrorString(status));
    }
  }
}

template <class T>
T* scratch(const Queue& queue, Index count) {
  return static_cast<T*>(queue.scratch(count * Index(sizeof(T))));
}

template <class I>
WG_INLINE I smaller(I a, I b) {
  return b < a ? b : a;
}

// How many of the `most` items from `first` on come before `end`.
WG_INLINE int items_before(Index end, Index first, int most) {
  return first < end ? int(smaller<Index>(end - first, most)) : 0;
}

// The axis of a sum, cut into `count` slices.
struct Slices {
  Index extent, length, count;

  WG_INLINE Index begin(Index slice) const { return slice * length; }
  WG_INLINE Index end(Index slice) const { return smaller(extent, (slice + 1) * length); }
};

// Enough slices to fill the GPU, if each takes `blocks` blocks. `longest`, a multiple of `grain`,
// bounds the rounding error that a running sum gathers.
inline Slices slices_of(const Queue& queue, Index extent, Index blocks, Index grain,
                        Index longest) {
  const Index wanted = ceil_div(queue.wanted_blocks, std::max<Index>(blocks, 1));
  const Index length = std::clamp(ceil_div(extent, wanted * grain) * grain, grain, longest);
  return {extent, length, ceil_div(extent, length)};
}

// Which part of which slice a block owns. Kernels that are short of registers keep it in shared
// memory, and read it again after their main loop.
struct BlockPlace {
  Index slice, first, begin, end;  // `first` is along the other axis

  // The whole block must call it. Each slice has `blocks` blocks, of `size` items of that axis.
  static WG_DEVICE const BlockPlace& of(Grid grid, const Slices& slices, Index blocks, int size) {
    auto& place = shared<BlockPlace>();
    if (threadIdx.x == 0) {
      const Index slice = grid.block() / blocks;
      place = {slice, grid.block() % blocks * size, slices.begin(slice), slices.end(slice)};
    }
    __syncthreads();  // it is there
    return place;
  }
};

// Calls f with the first of the sizes that holds `outputs`, as a constant. False if none does.
template <int... Sizes, class F>
bool with_capacity(Index outputs, F f) {
  return ((outputs <= Sizes && (f(std::integral_constant<int, Sizes>{}), true)) || ...);
}

// The sizes for which output_moments keeps a row's sums, or a unit's weights, in registers.
template <class T, class F>
bool with_few_outputs(Index outputs, F f) {
  if constexpr (is_single<T>)
    return with_capacity<2, 4, 10, 16>(outputs, f);
  else
    return with_capacity<2, 10>(outputs, f);
}

}  // namespace wg::cuda
