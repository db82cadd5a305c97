// Rounding to bfloat16, and products of such numbers.
//
// The instructions take two neighbouring terms of a sum in each 32-bit word. A matrix of those
// pairs is held, moved and transposed as if it were of floats.
#pragma once

#include "cpu/tiles.h"

namespace wg::cpu {

using Floats = Register<float>;
using FloatBits = Register<std::uint32_t>;

// The first `count` numbers from `first` on, and then zeros.
WG_INLINE Floats load_some(const float* first, Index stride, Index count) {
  if (stride == 1 && count >= kLanes<float>) return Vec<float>::load(first).part[0];
  Floats x{};
  for (Index i = 0; i < std::min<Index>(count, kLanes<float>); ++i) x[i] = first[i * stride];
  return x;
}

// The nearest bfloat16 to x or its square, in the low half of each word. Ties go to even.
WG_INLINE FloatBits rounded(Floats x, bool square) {
  if (square) x *= x;
  const FloatBits bits = FloatBits(x), nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return x == x ? nearest : FloatBits{} + 0x7fc0;
}

// Rounds a row of `from`, and pads it with zeros to a whole vector.
inline void round_row(const View<float>& from, Index row, Index count, bool square, void* to) {
  for (Index j = 0; j < count; j += kLanes<float>) {
    const Floats x = load_some(&from(row, j), from.column_stride, count - j);
    const auto narrow =
        __builtin_convertvector(rounded(x, square), Register<std::uint16_t, kVectorBytes / 2>);
    std::memcpy(static_cast<char*>(to) + 2 * j, &narrow, sizeof narrow);
  }
}

// Rounds the rows 2 i and 2 i + 1 into the pairs of row i, padded with zeros to a whole vector.
inline void pair_rows(const View<float>& from, Index rows, Index columns, bool square,
                      Block<float> to) {
  for (Index i = 0; i < rows; i += 2) {
    for (Index j = 0; j < columns; j += kLanes<float>) {
      const auto half = [&](Index row) {
        if (row == rows) return FloatBits{};
        __builtin_prefetch(&from(row, j + columns), 0, 2);  // for the next call
        return rounded(load_some(&from(row, j), from.column_stride, columns - j), square);
      };
      const FloatBits pairs = half(i) | half(i + 1) << 16;
      std::memcpy(to[i / 2] + j, &pairs, sizeof pairs);
    }
  }
}

// The ways to add a product to a sum: of floats, and of pairs with or without the instruction.
struct FloatTerms {
  static constexpr int kPerWord = 1;
  static WG_INLINE Floats add(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

struct WidenedPairs {
  static constexpr int kPerWord = 2;
  static WG_INLINE Floats add(Floats sum, Floats a, Floats b) {
    sum += Floats(FloatBits(a) & 0xffff0000) * Floats(FloatBits(b) & 0xffff0000);
    return sum + Floats(FloatBits(a) << 16) * Floats(FloatBits(b) << 16);
  }
};

#ifdef __AVX512F__
// As assembly, so that one library serves processors with and without it.
struct NativePairs {
  static constexpr int kPerWord = 2;
  static WG_INLINE Floats add(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

}  // namespace wg::cpu
