// The entries of a symmetric matrix's lower triangle, numbered row by row.
#pragma once

#include "cuda/platform.h"
#include "math/orthant.h"

namespace wg::cuda {

// Entry `index` of a lower triangle, or of its diagonal alone.
struct Entry {
  Index i, k;
};
WG_DEVICE Entry entry_at(Index index, bool diagonal) {
  if (diagonal) return {index, index};
  Index i = 0;
  while (lower(i + 1, 0) <= index) ++i;
  return {i, index - lower(i, 0)};
}
WG_INLINE Index entries(Index side, bool diagonal) { return diagonal ? side : lower(side, 0); }

}  // namespace wg::cuda
