// Work on a list of flat tensors. A task owns the same share of each, and takes it in short
// stretches, after each of which a sum moves to float64.
#pragma once

#include "cpu/tiles.h"

namespace wg::cpu {

// A part of one tensor.
template <class T>
class Stretch {
  Block<T> copies_;

 public:
  static constexpr Index kLength = 512, kCopies = 5;
  const Index first, count;

  Stretch(Block<T> copies, Index first, Index count)
      : copies_(copies), first(first), count(count) {}

  // This part of `from`, padded with zeros to whole vectors. Each read needs its own `copy`.
  const T* read(const T* from, int copy) const {
    return from ? window<T>({from, 0, 1}, 0, 1, first, count, {copies_[copy], 0}).data : from;
  }
  // Stores the vector that starts j numbers into this part, as far as it lies inside.
  WG_INLINE void write(const Wide<T>& values, Index j, T* to) const {
    if (j + Wide<T>::size <= count) return values.store(to + first + j);
    T last[Wide<T>::size];
    values.store(last);
    std::copy_n(last, count - j, to + first + j);
  }
};

// The sum of body(tensor, stretch) over every stretch of every tensor.
template <class T, class Tensor, class F>
double sum_over_stretches(const Tensor* tensors, Index count, Index threads, F body) {
  constexpr Index kLength = Stretch<T>::kLength;
  Index size = 0;
  for (Index i = 0; i < count; ++i) size += tensors[i].size;
  std::vector<double> sums(useful_threads(threads, size, 32768));
  parallel(sums.size(), [&](Index task) {
    Tile<T> copies(Stretch<T>::kCopies, kLength);
    double sum = 0;
    for (const Tensor* tensor = tensors; tensor < tensors + count; ++tensor) {
      const Range range = share(tensor->size, sums.size(), task, kLength);
      for (Index first = range.begin; first < range.end; first += kLength)
        sum += body(*tensor, Stretch<T>(copies, first, std::min(kLength, range.end - first)));
    }
    sums[task] = sum;
  });
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace wg::cpu
