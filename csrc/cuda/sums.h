// Sums in a fixed order: across lanes by shuffles, and across blocks by a second kernel.
#pragma once

#include "cuda/packs.h"

namespace wg::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffu;

// The sum over each run of `lanes` lanes, a power of two. The whole warp must call it, and every
// lane of a run gets the same bits.
template <class T>
WG_DEVICE T sum_lanes(T x, int lanes) {
  for (int gap = lanes / 2; gap > 0; gap /= 2) x += __shfl_xor_sync(kAllLanes, x, gap);
  return x;
}

// Folds one number from each thread of a block. The whole block must call it, and every thread
// gets the same bits.
template <int Threads, class Combine>
WG_DEVICE double fold_block(double x, Combine combine) {
  struct Warps {
    double parts[Threads / kWarp];
  };
  auto& parts = shared<Warps>().parts;
  for (int gap = kWarp / 2; gap > 0; gap /= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, gap));
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = x;
  __syncthreads();  // every warp has written
  double total = parts[0];
  for (int warp = 1; warp < Threads / kWarp; ++warp) total = combine(total, parts[warp]);
  __syncthreads();  // every warp has read
  return total;
}

template <int Threads>
WG_DEVICE double sum_block(double x) {
  return fold_block<Threads>(x, [](double a, double b) { return a + b; });
}

template <int Threads>
WG_DEVICE void write_block_sum(double x, double* out) {
  const double total = sum_block<Threads>(x);
  if (threadIdx.x == 0) *out = total;
}

// out[i] = the sum of parts[slice * size + i] over the slices, in float64. Defined in sums.cu.
template <class P, class T>
void sum_slices(const Queue& queue, const P* parts, Index slices, Index size, T* out);

// A result to which each slice of a sum gives a part. A lone slice writes the result itself, and
// with no slices it is zero.
template <class T>
struct Parts {
  T* out;  // null if the result is not wanted
  T* data = nullptr;
  Index slices, size;

  Parts(const Queue& queue, T* out, Index slices, Index size)
      : out(out), slices(slices), size(size) {
    if (out) data = slices == 1 ? out : scratch<T>(queue, slices * size);
  }
  void finish(const Queue& queue) const {
    if (out && slices != 1) sum_slices(queue, data, slices, size, out);
  }
  WG_DEVICE T* of(Index slice) const { return data + slice * size; }
};

}  // namespace wg::cuda
