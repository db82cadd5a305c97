// A Team is the lanes that work on one example together: a SIMD vector on a CPU (cpu/team.h), and
// the warps of a block on a GPU (cuda/team.h). All its members run the same statements. It has
//
//   V, kSize                    what one caller holds, and how many lanes a vector or a warp has
//   each(count, f)              calls f(first) for this warp's share of the items, kSize at a time
//   each_row(count, f)          calls f(item) for this warp's share, which leaves the lanes free
//   each_item(count, f)         calls f(item) for this caller's share, one at a time
//   each_in_row(count, f)       the same within each_row: the lanes of one warp share the items
//   index(first)                first, first + 1, ... over the lanes
//   load(at), store(at, x)      on padded memory
//   read(row, first, count, x)  from an argument, with x past its end
//   write(row, first, count, x) to a result
//   gather(row, list, first, count)   row[list[i]] for the items from `first`, or else row[0]
//   sum(x), highest(x)          over the lanes of a vector or a warp; each gets the same
//   sum_warps(x), highest_warps(x)   over the warps, lane by lane
//   is_first_lane()             whether this caller writes what its lanes share
//   wait()                      for the others, whose writes can then be read
//   collect(mask, first, list)  for one warp: lists the items where the mask holds, and counts them
//   multiply(c, rows, depth, b, width, out)           out = c b
//   add_dots(a, rows, b, columns, width, out)         out += a b^T, where `out` has no padding
#pragma once

#include "math/scalar.h"

namespace wg {

// No Team has more lanes. Arrays that a Team loads are padded to a multiple of it.
inline constexpr Index kMostLanes = 32;

WG_INLINE constexpr Index padded_for_lanes(Index count) {
  return ceil_div(count, kMostLanes) * kMostLanes;
}

// Rows of scratch memory, or of a result.
template <class T>
struct Block {
  T* data;
  Index stride;
  WG_INLINE T* operator[](Index row) const { return data + row * stride; }
  template <class Constant, class = std::enable_if_t<std::is_same_v<Constant, const T>>>
  WG_INLINE operator Block<Constant>() const {
    return {data, stride};
  }
};

}  // namespace wg
