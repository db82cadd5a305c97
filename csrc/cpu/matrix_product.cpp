// A packed float32 matrix product, which squares, rounds to bfloat16 and scales as it goes.
//
// A task owns a rectangle of the result. It packs a block of the right factor into panels that
// stay in its second cache, and runs a few rows of the left factor at a time across them. Each
// entry's sum has the same order for any number of threads, and wherever its row lies in the batch.
// With very few rows, packing would cost more than the product, and it takes dot products instead.
#include <cstring>

#include "cpu/bfloat16.h"
#include "cpu/products.h"

namespace wg::cpu {
namespace {

// The sums of kRows x kVectors vectors stay in registers.
constexpr int kRows = 6, kVectors = kRegisters == 32 ? 4 : 2, kWidth = kLanes<float>;
constexpr Index kPanel = kVectors * kWidth, kDepth = 512, kBlockRows = 8 * kRows;
// Of the right factor: about half the second cache of a processor with vectors of this width.
constexpr Index kPackedBytes = kVectorBytes == 64 ? 528 << 10 : 264 << 10;

// Where a block of sums goes. `times` may have null data.
struct Destination {
  Block<float> out;
  View<float> times;
  float scale;
  bool add;

  WG_INLINE Destination from(Index row, Index column) const {
    return {{out[row] + column, out.stride},
            {times.data ? &times(row, column) : nullptr, times.row_stride, times.column_stride},
            scale,
            add};
  }
};

// The same arithmetic for a vector and for one number, so that an edge has the same bits.
template <class V>
WG_INLINE V finished(V sum, V factor, V before) {
  return sum * factor + before;
}

void write_edge(const float* sums, Index rows, Index columns, const Destination& to) {
  for (Index r = 0; r < rows; ++r) {
    for (Index j = 0; j < columns; ++j) {
      const float factor = to.times.data ? to.scale * to.times(r, j) : to.scale;
      to.out[r][j] = finished(sums[r * kPanel + j], factor, to.add ? to.out[r][j] : 0.0f);
    }
  }
}

template <class Terms, int Rows, int Vectors>
__attribute__((noinline)) void multiply_panel(const View<float> left, const float* panel,
                                              Index depth, Index columns, const Destination to) {
  using V = Vec<float, Vectors>;
  V total[Rows];
  WG_EACH(Rows) total[k] = V(0);
  WG_EACH(Rows * Vectors) {
    const int row = k / Vectors, column = k % Vectors * kWidth;
    __builtin_prefetch(to.out[row] + column, 1, 2);
    if (to.times.data) __builtin_prefetch(&to.times(row, column), 0, 2);
  }
  const float* column = left.data;
#pragma GCC unroll 2
  for (Index i = 0; i < depth; ++i, column += left.column_stride, panel += kPanel) {
    const V right = V::load(panel);
    WG_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats x =
          Floats(FloatBits{} + __builtin_bit_cast(std::uint32_t, column[r * left.row_stride]));
      WG_EACH(Vectors) total[r].part[k] = Terms::add(total[r].part[k], x, right.part[k]);
    }
  }
  if (columns == V::size && (!to.times.data || to.times.column_stride == 1)) {
    WG_EACH(Rows) {
      const V factor = to.times.data ? V(to.scale) * V::load(&to.times(k, 0)) : V(to.scale);
      finished(total[k], factor, to.add ? V::load(to.out[k]) : V(0)).store(to.out[k]);
    }
  } else {
    float sums[Rows * kPanel];
    WG_EACH(Rows) total[k].store(sums + k * kPanel);
    write_edge(sums, Rows, columns, to);
  }
}

// Picks the smallest compiled block that holds `rows` x `columns`.
template <class Terms, int Rows = kRows, int Vectors = kVectors>
WG_INLINE void multiply_block(const View<float>& left, const float* panel, Index depth, Index rows,
                              Index columns, const Destination& to) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_block<Terms, Rows - 1, Vectors>(left, panel, depth, rows, columns, to);
  }
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kWidth)
      return multiply_block<Terms, Rows, Vectors - 1>(left, panel, depth, rows, columns, to);
  }
  multiply_panel<Terms, Rows, Vectors>(left, panel, depth, columns, to);
}

#ifdef __AVX2__
// Writes 4 columns of 8 rows as 4 rows of a panel.
template <bool Square>
WG_INLINE void transpose(const float* from, Index stride, float* to) {
  __m256 x[4];
  WG_EACH(4) x[k] = _mm256_loadu2_m128(from + (k + 4) * stride, from + k * stride);
  if constexpr (Square) WG_EACH(4) x[k] *= x[k];
  const __m256 low[] = {_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3])};
  const __m256 high[] = {_mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])};
  _mm256_storeu_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
  _mm256_storeu_ps(to + kPanel, _mm256_shuffle_ps(low[0], low[1], 0xee));
  _mm256_storeu_ps(to + 2 * kPanel, _mm256_shuffle_ps(high[0], high[1], 0x44));
  _mm256_storeu_ps(to + 3 * kPanel, _mm256_shuffle_ps(high[0], high[1], 0xee));
}
#endif

// Panel p holds columns p * kPanel on, row after row. The last is padded with zeros.
// Without `Square` it must only move bits. Were that a variable, clang would multiply by 1, which
// flushes a pair of bfloat16 that looks like a subnormal number.
template <bool Square>
void pack(const View<float>& right, Index depth, Index columns, float* panels) {
  using V = Vec<float>;
  const auto at = [=](Index i, Index j) {
    return panels + (j / kPanel * depth + i) * kPanel + j % kPanel;
  };
  Index done_depth = 0, done_columns = 0;
  if (right.column_stride == 1) {
    done_depth = depth, done_columns = columns / kWidth * kWidth;
    for (Index i = 0; i < depth; ++i) {
      for (Index j = 0; j < done_columns; j += kWidth) {
        __builtin_prefetch(&right(std::min(i + 8, depth - 1), j), 0, 2);
        const V x = V::load(&right(i, j));
        (Square ? x * x : x).store(at(i, j));
      }
    }
  }
#ifdef __AVX2__
  else if (right.row_stride == 1) {
    done_depth = depth / 4 * 4, done_columns = columns / 8 * 8;
    for (Index j = 0; j < done_columns; j += 8) {
      const Index next = std::min(j + 8, done_columns - 8);
      for (Index i = 0; i < done_depth; i += 4) {
        WG_EACH(2) __builtin_prefetch(&right(i, next + i / 2 % 8 + k), 0, 2);
        transpose<Square>(&right(i, j), right.column_stride, at(i, j));
      }
    }
  }
#endif
  for (Index i = 0; i < depth; ++i) {
    for (Index j = i < done_depth ? done_columns : 0; j < round_up(columns, kWidth); ++j) {
      const float x = j < columns ? right(i, j) : 0.0f;
      *at(i, j) = Square ? x * x : x;
    }
  }
}

// A left factor that is stored by columns, as strips of kRows rows. Each of its columns lies on
// another page, so the rows that come next are fetched ahead.
void pack_left(const View<float>& left, Index rows, Index depth, bool more, float* strips) {
  for (Index i = 0; i < depth; ++i) {
    const float* column = &left(0, i);
    if (more) WG_EACH(kBlockRows / 16) __builtin_prefetch(column + rows + 16 * k + 15, 0, 2);
    Index r = 0;
    for (; r + kRows <= rows; r += kRows)
      std::memcpy(strips + r * depth + i * kRows, column + r, kRows * sizeof(float));
    if (r < rows) std::copy(column + r, column + rows, strips + r * depth + i * kRows);
  }
}

View<float> from(const View<float>& view, Index row, Index column) {
  return {&view(row, column), view.row_stride, view.column_stride};
}

// The size of each of the fewest equal pieces, in whole `step`s, that are at most `most`.
Index even_piece(Index size, Index most, Index step) {
  return round_up(ceil_div(size, ceil_div(size, most)), step);
}

View<float> transposed(const View<float>& view) {
  return {view.data, view.column_stride, view.row_stride};
}

// As `pack`, in pairs of bfloat16. `scratch` has room for one panel's columns.
void pack_pairs(const View<float>& right, Index depth, Index columns, bool square,
                Block<float> scratch, float* panels) {
  const Index words = ceil_div(depth, 2);
  for (Index j = 0; j < columns; j += kPanel, panels += words * kPanel) {
    const Index count = std::min(kPanel, columns - j);
    if (right.row_stride != 1) {
      pair_rows(from(right, 0, j), depth, count, square, {panels, kPanel});
      continue;
    }
    for (Index k = 0; k < count; ++k)
      round_row(transposed(right), j + k, depth, square, scratch[k]);
    pack<false>({scratch.data, 1, scratch.stride}, words, count, panels);
  }
}

// A block of the left factor in pairs of bfloat16, stored by rows or by columns as it was.
View<float> left_pairs(const View<float>& left, Index rows, Index depth, Block<float> scratch) {
  if (left.row_stride == 1) {
    pair_rows(transposed(left), depth, rows, false, {scratch.data, kBlockRows});
    return {scratch.data, 1, kBlockRows};
  }
  for (Index r = 0; r < rows; ++r) round_row(left, r, depth, false, scratch[r]);
  return {scratch.data, scratch.stride, 1};
}

template <class Terms>
void multiply_rectangle(const MatrixProduct& p, Range rows, Range columns) {
  constexpr bool kPairs = Terms::kPerWord == 2;
  const Index word_step = even_piece(ceil_div(p.depth, Terms::kPerWord), kDepth, 4);
  const Index most_columns = std::max(kPackedBytes / 4 / word_step / kPanel, Index(1)) * kPanel;
  const Index column_step = even_piece(columns.end - columns.begin, most_columns, kPanel);
  const bool packs_left = !kPairs && p.left.column_stride != 1 && p.left.row_stride == 1;
  const Tile<float> panels(1, word_step * column_step);
  const Tile<float> scratch(kPairs || packs_left ? std::max(kPanel, kBlockRows) : 0, word_step);
  for (Index column = columns.begin; column < columns.end; column += column_step) {
    const Index width = std::min(column_step, columns.end - column);
    for (Index first = 0; first < p.depth; first += word_step * Terms::kPerWord) {
      const Index depth = std::min(word_step * Terms::kPerWord, p.depth - first);
      const Index words = ceil_div(depth, Terms::kPerWord);
      const Destination to{{p.out, p.out_stride}, p.times, p.scale, p.add || first > 0};
      if constexpr (kPairs)
        pack_pairs(from(p.right, first, column), depth, width, p.square, scratch, panels.data);
      else
        (p.square ? pack<true> : pack<false>)(from(p.right, first, column), depth, width,
                                              panels.data);
      for (Index top = rows.begin; top < rows.end; top += kBlockRows) {
        const Index height = std::min(kBlockRows, rows.end - top);
        View<float> block = from(p.left, top, first);
        if constexpr (kPairs) block = left_pairs(block, height, depth, scratch);
        if (packs_left) pack_left(block, height, depth, top + 2 * height <= rows.end, scratch.data);
        for (Index r = 0; r < height; r += kRows) {
          const View<float> left =
              packs_left ? View<float>{scratch.data + r * depth, 1, kRows} : from(block, r, 0);
          for (Index j = 0; j < width; j += kPanel) {
            multiply_block<Terms>(left, panels.data + j * words, words, height - r,
                                  std::min(kPanel, width - j), to.from(top + r, column + j));
          }
        }
      }
    }
  }
}

constexpr Index kFewRows = 7;

// For few rows, and a right factor that is stored by columns.
void dot_rectangle(const MatrixProduct& p, Range rows, Range columns) {
  const Index height = rows.end - rows.begin, step = std::min(2 * kDepth, padded<float>(p.depth));
  const Tile<float> lefts(height, step), rights(kPanel, step);
  const Destination to{{p.out, p.out_stride}, p.times, p.scale, p.add};
  for (Index column = columns.begin; column < columns.end; column += kPanel) {
    const Index width = std::min(kPanel, columns.end - column);
    float sums[kFewRows * kPanel] = {};
    for (Index first = 0; first < p.depth; first += step) {
      const Index depth = std::min(step, p.depth - first), whole = padded<float>(depth);
      const auto left = window<float>(p.left, rows.begin, height, first, depth, lefts);
      auto right = window<float>(transposed(p.right), column, width, first, depth, rights);
      if (p.square) {
        for (Index j = 0; j < width; ++j) multiply(right[j], right[j], whole, rights[j]);
        right = rights;
      }
      add_dots(left, height, right, width, whole, sums, kPanel);
    }
    write_edge(sums, height, width, to.from(rows.begin, column));
  }
}

auto rectangle_kernel(const MatrixProduct& p) {
  if (!p.bfloat16)
    return p.rows <= kFewRows && p.right.row_stride == 1 ? &dot_rectangle
                                                         : &multiply_rectangle<FloatTerms>;
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512bf16")) return &multiply_rectangle<NativePairs>;
#endif
  return &multiply_rectangle<WidenedPairs>;
}

}  // namespace

void matrix_product(const MatrixProduct& p, int threads) {
  // Moving a number costs about as much as four multiply-adds.
  const Index tasks = useful_threads(threads, (p.rows + 4) * p.columns * (p.depth + 4), 1 << 19);
  // Of the ways to cut the result, take the one whose rectangles read the least. Packing a column
  // of the right factor costs more than reading a row of the left.
  const auto cost = [&](Index parts) { return p.rows / parts + 2 * p.columns * parts / tasks; };
  Index row_parts = 1;
  for (Index parts = 2; parts <= tasks; ++parts) {
    if (tasks % parts == 0 && cost(parts) < cost(row_parts)) row_parts = parts;
  }
  const Index column_parts = tasks / row_parts;
  const auto multiply = rectangle_kernel(p);
  parallel(tasks, [&](Index task) {
    const Range rows = share(p.rows, row_parts, task / column_parts, kRows);
    const Range columns = share(p.columns, column_parts, task % column_parts, kWidth);
    if (rows.begin < rows.end && columns.begin < columns.end) multiply(p, rows, columns);
  });
}

void round_to_bfloat16(const View<float>& from, Index rows, Index columns, bool square,
                       std::uint16_t* to, Index stride, int threads) {
  const Index tasks = useful_threads(threads, rows * columns, 1 << 15);
  parallel(tasks, [&](Index task) {
    const Range own = share(rows, tasks, task);
    for (Index r = own.begin; r < own.end; ++r)
      round_row(from, r, columns, square, to + r * stride);
  });
}

}  // namespace wg::cpu
