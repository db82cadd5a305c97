// The Team of math/team.h on a GPU: a block of `Warps` warps.
#pragma once

#include "cuda/sums.h"
#include "math/team.h"

namespace wg::cuda {

template <class T, int Warps>
struct BlockTeam {
  using V = T;
  static constexpr Index kSize = kWarp;
  static constexpr int kThreads = Warps * kWarp;

  static WG_DEVICE int lane() { return threadIdx.x % kWarp; }
  static WG_DEVICE int warp() { return Warps == 1 ? 0 : threadIdx.x / kWarp; }

  template <class F>
  static WG_DEVICE void each(Index count, F f) {
    WG_ROLLED
    for (Index first = warp() * kWarp; first < count; first += kThreads) f(first);
  }
  template <class F>
  static WG_DEVICE void each_row(Index count, F f) {
    for (Index item = warp(); item < count; item += Warps) f(item);
  }
  template <class F>
  static WG_DEVICE void each_item(Index count, F f) {
    WG_ROLLED
    for (Index item = threadIdx.x; item < count; item += kThreads) f(item);
  }
  template <class F>
  static WG_DEVICE void each_in_row(Index count, F f) {
    WG_ROLLED
    for (Index item = lane(); item < count; item += kWarp) f(item);
  }

  static WG_DEVICE T index(Index first) { return T(first + lane()); }
  static WG_DEVICE T load(const T* at) { return at[lane()]; }
  static WG_DEVICE void store(T* at, T x) { at[lane()] = x; }
  static WG_DEVICE T read(const T* row, Index first, Index count, T other) {
    return first + lane() < count ? row[first + lane()] : other;
  }
  static WG_DEVICE void write(T* row, Index first, Index count, T x) {
    if (first + lane() < count) row[first + lane()] = x;
  }
  static WG_DEVICE T gather(const T* row, const std::int32_t* list, Index first, Index count) {
    return row[first + lane() < count ? list[first + lane()] : 0];
  }

  static WG_DEVICE T sum(T x) { return sum_lanes(x, kWarp); }
  static WG_DEVICE T highest(T x) {
    for (int gap = kWarp / 2; gap > 0; gap /= 2)
      x = at_least(x, __shfl_xor_sync(kAllLanes, x, gap));
    return x;
  }
  static WG_DEVICE T sum_warps(T x) {
    return fold_warps(x, [](T a, T b) { return a + b; });
  }
  static WG_DEVICE T highest_warps(T x) {
    return fold_warps(x, [](T a, T b) { return at_least(a, b); });
  }
  static WG_DEVICE bool is_first_lane() { return lane() == 0; }
  static WG_DEVICE void wait() { __syncthreads(); }

  static WG_DEVICE Index collect(bool mask, Index first, std::int32_t* list) {
    int before = 0, count = mask;
    for (int gap = 1; gap < kWarp; gap *= 2) {
      const int others = __shfl_xor_sync(kAllLanes, count, gap);
      before += lane() & gap ? others : 0, count += others;
    }
    if (mask) list[before] = std::int32_t(first + lane());
    return count;
  }

  // A warp owns kRows rows at a time, so each number of b that it loads serves them all.
  static WG_DEVICE void multiply(const View<T>& c, Index rows, Index depth, Block<const T> b,
                                 Index width, Block<T> out) {
    each_row(ceil_div(rows, kRows), [&](Index group) {
      const Index top = group * kRows;
      each_in_row(width, [&](Index n) {
        T total[kRows] = {};
        for (Index i = 0; i < depth; ++i) {
          const T x = b[i][n];
          WG_UNROLL
          for (int r = 0; r < kRows; ++r) total[r] += c(smaller(top + r, rows - 1), i) * x;
        }
        WG_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (top + r < rows) out[top + r][n] = total[r];
        }
      });
    });
  }

  // A warp owns a row of `out`, and its lanes share each of kRows dot products at a time.
  static WG_DEVICE void add_dots(Block<const T> a, Index rows, Block<const T> b, Index columns,
                                 Index width, Block<T> out) {
    each_row(rows, [&](Index row) {
      for (Index left = 0; left < columns; left += kRows) {
        T total[kRows] = {};
        each_in_row(width, [&](Index n) {
          const T x = a[row][n];
          WG_UNROLL
          for (int r = 0; r < kRows; ++r) total[r] += x * b[smaller(left + r, columns - 1)][n];
        });
        WG_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const T dot = sum(total[r]);
          if (lane() == r && left + r < columns) out[row][left + r] += dot;
        }
      }
    });
  }

 private:
  static constexpr int kRows = 4;
  struct Parts {
    T of[Warps][kWarp];
  };

  template <class Combine>
  static WG_DEVICE T fold_warps(T x, Combine combine) {
    auto& parts = shared<Parts>().of;
    parts[warp()][lane()] = x;
    __syncthreads();  // every warp has written
    x = parts[0][lane()];
    for (int other = 1; other < Warps; ++other) x = combine(x, parts[other][lane()]);
    __syncthreads();  // every warp has read
    return x;
  }
};

}  // namespace wg::cuda
