// The two register-blocked matrix products that the contractions are made of. Both run their
// vectors along the hidden units, so they stay full at any batch size and any number of outputs.
#pragma once

#include "cpu/tiles.h"

namespace wg::cpu {

inline constexpr int kDotRows = 4, kDotColumns = kRegisters == 32 ? 5 : 3;
inline constexpr int kCombineRows = kRegisters == 32 ? 12 : 6;

template <int Rows, int Columns, class T>
WG_INLINE void dot_block(Block<const T> a, Block<const T> b, Index count, T* out, Index row_stride,
                         Index column_stride) {
  using V = Vec<T>;
  V total[Rows][Columns];
  WG_EACH(Rows * Columns) total[k / Columns][k % Columns] = V(0);
  for (Index j = 0; j < count; j += V::size) {
    V right[Columns];
    WG_EACH(Columns) right[k] = V::load(b[k] + j);
    WG_UNROLL
    for (int r = 0; r < Rows; ++r) {
      V left = V::load(a[r] + j);
      keep_in_register(left);
      WG_EACH(Columns) total[r][k] = total[r][k] + left * right[k];
    }
  }
  WG_UNROLL
  for (int c = 0; c < Columns; ++c, out += column_stride) {
    if constexpr (Rows == 4) {
      auto sums = four_sums(total[0][c], total[1][c], total[2][c], total[3][c]), before = sums;
      if (row_stride == 1) {
        std::memcpy(&before, out, sizeof before);
        sums += before;
        std::memcpy(out, &sums, sizeof sums);
      } else {
        WG_EACH(4) out[k * row_stride] += sums[k];
      }
    } else {
      WG_EACH(Rows) out[k * row_stride] += sum(total[k][c]);
    }
  }
}

template <int Rows, int Columns, class T>
void dot_rows(Block<const T> a, Block<const T> b, Index columns, Index count, T* out,
              Index row_stride, Index column_stride) {
  // Two narrower blocks keep more sums in flight than a full one and a single column.
  for (; columns >= Columns && (Columns < 3 || columns != Columns + 1);
       columns -= Columns, b.data = b[Columns], out += Columns * column_stride) {
    dot_block<Rows, Columns>(a, b, count, out, row_stride, column_stride);
  }
  if constexpr (Columns > 1) {
    if (columns > 0)
      dot_rows<Rows, Columns - 1>(a, b, columns, count, out, row_stride, column_stride);
  }
}

// out[r * row_stride + c * column_stride] += the sum over j < count of a[r][j] * b[c][j].
template <class T>
void add_dots(Block<const T> a, Index rows, Block<const T> b, Index columns, Index count, T* out,
              Index row_stride, Index column_stride = 1) {
  for (; rows >= kDotRows; rows -= kDotRows, a.data = a[kDotRows], out += kDotRows * row_stride) {
    dot_rows<kDotRows, kDotColumns>(a, b, columns, count, out, row_stride, column_stride);
  }
  for (; rows > 0; --rows, a.data = a[1], out += row_stride) {
    dot_rows<1, 5>(a, b, columns, count, out, row_stride, column_stride);
  }
}

// Forms the sums over k < depth of c(r, k) * b[k][j], and hands each block of them to
// finish(first row, j, array of vectors). Inlined, it would be short of registers.
template <int Rows = kCombineRows, class T, class Finish>
__attribute__((noinline)) void combine(const View<T> c, Index rows, Index depth,
                                       const Block<const T> b, Index count, const Finish finish,
                                       Index row = 0) {
  using V = Wide<T>;
  for (; row + Rows <= rows; row += Rows) {
    for (Index j = 0; j < count; j += V::size) {
      V total[Rows];
      WG_EACH(Rows) total[k] = V(0);
      const T *left = &c(row, 0), *right = b.data + j;
      for (Index i = 0; i < depth; ++i, left += c.column_stride, right += b.stride) {
        const V x = V::load(right);
        WG_EACH(Rows) total[k] = total[k] + V(left[k * c.row_stride]) * x;
      }
      finish(row, j, total);
    }
  }
  if constexpr (Rows > 1) {
    if (row < rows)
      combine<(Rows > 6 ? 6 : Rows > 4 ? 4 : Rows / 2)>(c, rows, depth, b, count, finish, row);
  }
}

template <class T, bool Add>
struct Write {
  Block<T> to;
  template <int Rows>
  WG_INLINE void operator()(Index row, Index j, const Wide<T> (&total)[Rows]) const {
    WG_EACH(Rows) {
      T* at = to[row + k] + j;
      if constexpr (Add)
        (total[k] + Wide<T>::load(at)).store(at);
      else
        total[k].store(at);
    }
  }
};

// to = c b
template <class T>
void set_product(const View<T>& c, Index rows, Index depth, Block<const T> b, Index count,
                 Block<T> to) {
  combine(c, rows, depth, b, count, Write<T, false>{to});
}

// to += c^T b, where c has `depth` rows
template <class T>
void add_transposed_product(const View<T>& c, Index rows, Index depth, Block<const T> b,
                            Index count, Block<T> to) {
  combine(View<T>{c.data, c.column_stride, c.row_stride}, rows, depth, b, count,
          Write<T, true>{to});
}

}  // namespace wg::cpu
