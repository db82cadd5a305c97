// Products of float32's accuracy on the tensor cores, which read only 11 bits of a factor.
//
// Each factor is cut into those bits and the rest, and three of the four products are taken. The
// cores round their sums towards zero, which would bias a long one. So only a few terms are added
// there, and the running sums are ordinary ones.
//
// A warp's lanes form 8 groups of 4 members. Of a result of 16 x 8, a lane holds the rows `group`
// and `group` + 8, in the columns 2 `member` and 2 `member` + 1.
#pragma once

#include "cuda/packs.h"

namespace wg::cuda {

struct Lane {
  int index = threadIdx.x % kWarp, group = index / 4, member = index % 4;
};

// Four numbers, as their leading bits and the rest.
struct Split {
  Pack<float> high, low;

  static WG_DEVICE Split of(const Pack<float>& x) {
    Split parts;
    WG_FOR(u, 4) parts.high[u] = tf32_part(x[u]), parts.low[u] = x[u] - parts.high[u];
    return parts;
  }
};

// Right factors in shared memory, each as a pack for every lane.
template <int Count, bool Fly = false>
class RightFactors {
  Pack<float> high_[Count * kWarp], low_[Fly ? 1 : Count * kWarp];

 public:
  static constexpr int kPacks = Count * kWarp;

  WG_DEVICE void set(int pack, const Pack<float>& values) {
    const Split parts = Split::of(values);
    if (Fly)
      high_[pack] = values;
    else
      high_[pack] = parts.high, low_[pack] = parts.low;
  }
  // From global memory, by the whole block. See `finish_copies`.
  template <int Threads>
  WG_DEVICE void start_copy(const RightFactors& from) {
    constexpr int kAll = sizeof from / sizeof(Pack<float>);
    WG_FOR(n, ceil_div(kAll, Threads)) {
      const int pack = threadIdx.x + n * Threads;
      if (pack < kAll)
        copy_later(reinterpret_cast<Pack<float>*>(this) + pack,
                   reinterpret_cast<const Pack<float>*>(&from) + pack);
    }
  }
  WG_DEVICE Split get(int factor, const Lane& lane) const {
    if (Fly) return Split::of(high_[factor * kWarp + lane.index]);
    return {high_[factor * kWarp + lane.index], low_[factor * kWarp + lane.index]};
  }
};

// A right factor's pack holds two matrices of 8 x 8, and `half` picks one.
WG_DEVICE void add_small_terms(float (&sum)[4], const Split& left, const Split& right, int half) {
  multiply_tf32(sum, left.low.at, right.high[2 * half], right.high[2 * half + 1]);
  multiply_tf32(sum, left.high.at, right.low[2 * half], right.low[2 * half + 1]);
}
WG_DEVICE void add_large_term(float (&sum)[4], const Split& left, const Split& right, int half) {
  multiply_tf32(sum, left.high.at, right.high[2 * half], right.high[2 * half + 1]);
}

// A left factor of 16 x 16. A lane gives its two rows' entries in the columns 4 `member` on.
class LeftFactor {
  Split halves_[2];

 public:
  LeftFactor() = default;
  template <class F>
  WG_DEVICE explicit LeftFactor(F entry) {
    WG_FOR(half, 2) {
      const int k = 2 * half;
      halves_[half] = Split::of({entry(0, k), entry(1, k), entry(0, k + 1), entry(1, k + 1)});
    }
  }

  // A lane's pack of `right` is of the column `group`, in the rows 4 `member` on.
  WG_DEVICE void add_product(const Split& right, float (&sum)[4]) const {
    float terms[4] = {};
    WG_FOR(half, 2) add_small_terms(terms, halves_[half], right, half);
    WG_FOR(half, 2) add_large_term(terms, halves_[half], right, half);
    WG_FOR(e, 4) sum[e] += terms[e];
  }
};

}  // namespace wg::cuda
