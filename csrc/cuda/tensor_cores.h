// Products of a 16 x 8 and an 8 x 8 matrix on tensor cores, to nearly float32's accuracy.
//
// A number is split into its nearest TF32 and the rest. One instruction multiplies the TF32 parts,
// exactly. A second, in bfloat16, adds each rest times the other whole number, so a product is off
// by at most 2^-18, and as often up as down. Tensor cores round their sums toward zero, so a long
// sum must be gathered outside them.
//
// Lane 4 g + t of the warp holds these entries:
//   left      (g, t)    (g + 8, t)    (g, t + 4)    (g + 8, t + 4)
//   right     (t, g)    (t + 4, g)
//   result    (g, 2 t)  (g, 2 t + 1)  (g + 8, 2 t)  (g + 8, 2 t + 1)
#pragma once

#include "cuda/packs.h"

namespace wg::cuda {

// A lane's entries of a left factor (4) or of a right one (2).
template <int Entries>
struct alignas(16) Fragment {
  unsigned tf32[Entries], rest[Entries];

  WG_DEVICE void set(int i, float x) {
    unsigned bits;
    memcpy(&bits, &x, sizeof x);
    tf32[i] = (bits + 0x1000u) & 0xffffe000u;  // a NaN may turn to zero here, but not in `rest`
    float rounded;
    memcpy(&rounded, &tf32[i], sizeof x);
    rest[i] = Entries == 4 ? to_bfloats(x - rounded, x) : to_bfloats(x, x - rounded);
  }
};
using Left = Fragment<4>;
using Right = Fragment<2>;

struct TileSum {
  float at[4] = {};

  WG_DEVICE void add(const Left& a, const Right& b) {
    mma_bfloat(at, a.rest, b.rest);
    mma_tf32(at, a.tf32, b.tf32);
  }
  WG_DEVICE void operator+=(const TileSum& other) { WG_FOR(i, 4) at[i] += other.at[i]; }
};

}  // namespace wg::cuda
