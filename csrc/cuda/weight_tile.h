// A tile of the output layer in shared memory, for kernels whose lanes walk along the units.
#pragma once

#include "cuda/packs.h"

namespace wg::cuda {

inline constexpr int kTileUnits = 256;

// One unit's weights, in registers.
template <class T, int Outputs>
struct UnitWeights {
  T mean[Outputs], variance[Outputs];
};

// The means and variances of Outputs x kTileUnits weights, for a block of kTileUnits threads.
// Neighbouring lanes read neighbouring packs, so no two share a bank.
template <class T, int Outputs>
class WeightTile {
  static constexpr int N = kPack<T>, kPacks = kTileUnits / N, kChunks = 2 * Outputs / N;
  static_assert(2 * Outputs % N == 0);
  Pack<T> packs_[N][kChunks * kPacks + 8 / N];  // the padding spreads `fill` over the banks

 public:
  // Each thread brings one unit. Weights past the last unit or output are zero.
  WG_DEVICE void fill(const Weights<T>& weights, Index first_output, Index first_unit, Index end) {
    const int j = threadIdx.x;
    const int outputs =
        first_unit + j < end ? items_before(weights.outputs, first_output, Outputs) : 0;
    const T* mean = weights.mean.data + offset_of(weights.mean, first_output, first_unit + j);
    const T* std = weights.std.data + offset_of(weights.std, first_output, first_unit + j);
    WG_FOR(chunk, kChunks) {
      Pack<T> pack;
      WG_FOR(k, N / 2) {
        const bool inside = chunk * N / 2 + k < outputs;
        pack[2 * k] = inside ? *mean : T(0);
        pack[2 * k + 1] = inside ? square(*std) : T(0);
        mean += weights.mean.row_stride, std += weights.std.row_stride;
      }
      packs_[j % N][chunk * kPacks + j / N] = pack;
    }
  }

  // The weights of the tile's unit number `pack` * N + u.
  WG_DEVICE UnitWeights<T, Outputs> unit(int pack, int u) const {
    UnitWeights<T, Outputs> w;
    WG_FOR(chunk, kChunks) {
      const Pack<T> values = packs_[u][chunk * kPacks + pack];
      WG_FOR(k, N / 2) {
        w.mean[chunk * N / 2 + k] = values[2 * k];
        w.variance[chunk * N / 2 + k] = values[2 * k + 1];
      }
    }
    return w;
  }
};

}  // namespace wg::cuda
