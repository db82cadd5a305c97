// Sharing work among threads, and moving tiles in and out of padded scratch memory.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/simd_math.h"
#include "math/team.h"

namespace wg::cpu {

struct Range {
  Index begin, end;
};

WG_INLINE constexpr Index round_up(Index a, Index step) { return ceil_div(a, step) * step; }

// Part `part` of `parts` near-equal parts of [0, size), cut at multiples of `step`.
inline Range share(Index size, Index parts, Index part, Index step = 1) {
  const Index steps = ceil_div(size, step);
  return {std::min(size, steps * part / parts * step),
          std::min(size, steps * (part + 1) / parts * step)};
}

// How many threads `work` keeps busy, if each should get at least `grain` of it.
inline Index useful_threads(Index threads, Index work, Index grain) {
  return std::clamp<Index>(work / grain, 1, threads);
}

// Tail probabilities underflow, and x86 takes a hundred cycles over each subnormal result.
// Subnormal inputs keep their value.
class FlushSubnormalResults {
#ifdef __x86_64__
  unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormalResults() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormalResults() { _mm_setcsr(saved_); }
#endif
};

// The split into tasks is fixed by `count`, so a result repeats bit for bit.
template <class F>
void parallel(Index count, F body) {
  run_tasks(
      count,
      [](Index task, void* context) {
        [[maybe_unused]] const FlushSubnormalResults guard;
        (*static_cast<F*>(context))(task);
      },
      &body);
}

// Uninitialised scratch rows, an odd number of cache lines apart so that they share no cache set.
template <class T>
class Tile : public Block<T> {
  static constexpr std::align_val_t kLine{64};

 public:
  Tile(Index rows, Index columns) {
    constexpr Index line = 64 / sizeof(T);
    this->stride = (ceil_div(columns, line) | 1) * line;
    this->data = static_cast<T*>(::operator new(rows* this->stride * sizeof(T), kLine));
  }
  Tile(const Tile&) = delete;
  ~Tile() { ::operator delete(this->data, kLine); }
  void clear(Index rows) { std::fill_n(this->data, rows * this->stride, T(0)); }
};

template <class T>
WG_INLINE Index padded(Index count) {
  return round_up(count, Wide<T>::size);
}

// Copies a window of `from` to `to`, and pads each row with zeros.
template <class T>
void gather(const View<T>& from, Index row, Index rows, Index column, Index count, Block<T> to) {
  for (Index r = 0; r < rows; ++r) {
    const T* source = &from(row + r, column);
    if (from.column_stride == 1) {
      std::copy_n(source, count, to[r]);
    } else if (from.column_stride == 0) {
      for (Index j = 0; j < count; j += Wide<T>::size) Wide<T>(*source).store(to[r] + j);
    } else {
      for (Index j = 0; j < count; ++j) to[r][j] = source[j * from.column_stride];
    }
    std::fill(to[r] + count, to[r] + padded<T>(count), T(0));
  }
}

// The same window, in place if it can be read in whole vectors.
template <class T>
Block<const T> window(const View<T>& from, Index row, Index rows, Index column, Index count,
                      Block<T> scratch) {
  if (from.column_stride == 1 && count == padded<T>(count))
    return {&from(row, column), from.row_stride};
  gather(from, row, rows, column, count, scratch);
  return scratch;
}

// to = scale * a * b over `count` padded columns.
template <class T>
WG_INLINE void multiply(const T* a, const T* b, Index count, T* to, T scale = 1) {
  using V = Wide<T>;
  for (Index j = 0; j < count; j += V::size)
    (V(scale) * V::load(a + j) * V::load(b + j)).store(to + j);
}

// to += a * b
template <class T>
WG_INLINE void multiply_add(const T* a, const T* b, Index count, T* to) {
  using V = Wide<T>;
  for (Index j = 0; j < count; j += V::size)
    (V::load(to + j) + V::load(a + j) * V::load(b + j)).store(to + j);
}

// to += from, where `to` has no padding.
template <class T>
WG_INLINE void add_row(const T* from, Index count, T* to) {
  using V = Vec<T>;
  Index j = 0;
  for (; j + V::size <= count; j += V::size) (V::load(to + j) + V::load(from + j)).store(to + j);
  for (; j < count; ++j) to[j] += from[j];
}

// Outputs that share their standard deviations share the noise of their weights too.
template <class T>
Index noise_rows(const Weights<T>& weights) {
  return weights.std.row_stride == 0 ? 1 : weights.outputs;
}

// The means and variances of a layer's weights, for one tile of hidden units.
template <class T>
struct WeightTile {
  Tile<T> mean, variance;
  WeightTile(Index rows, Index span) : mean(rows, span), variance(rows, span) {}

  // Fills `rows` rows from `first` on, from views whose columns are the hidden units.
  void load(const View<T>& means, const View<T>& stds, Index rows, Index unit, Index count,
            Index first = 0) {
    gather(means, 0, rows, unit, count, {mean[first], mean.stride});
    gather(stds, 0, rows, unit, count, {variance[first], variance.stride});
    for (Index r = first; r < first + rows; ++r)
      multiply(variance[r], variance[r], padded<T>(count), variance[r]);
  }
};

// An output that several tasks add to. Each has its own copy, the first being the output itself.
template <class T>
class Partials {
  T* out_;
  Index size_, parts_;
  std::vector<T> rest_;

 public:
  Partials(T* out, Index size, Index parts)
      : out_(out), size_(out ? size : 0), parts_(parts), rest_(size_ * (parts - 1)) {}
  T* operator[](Index part) {
    return part == 0 || !out_ ? out_ : rest_.data() + (part - 1) * size_;
  }
  void reduce() {
    for (Index part = 1; part < parts_; ++part) add_row((*this)[part], size_, out_);
  }
};

}  // namespace wg::cpu
