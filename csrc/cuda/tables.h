// Work on a list of flat tensors. A block owns a stretch of one tensor, and its threads take turns
// at the 16-byte packs. The table of tensors is the kernel's parameter, so nothing is copied to the
// GPU.
#pragma once

#include <vector>

#include "cuda/sums.h"

namespace wg::cuda {

inline constexpr int kTableThreads = 256;

// One thread's pack of a tensor.
template <class T>
struct PackPlace {
  Index first;
  int count;

  // The padding is zero, and so is all of a null tensor.
  WG_DEVICE Pack<T> read(const T* from) const {
    return from ? load<kPack<T>>(View<T>{from, 0, 1}, 0, first, count) : Pack<T>{};
  }
  WG_DEVICE void write(const Pack<T>& values, T* to) const { store(to + first, values, count); }
};

template <class T, class Tensor>
struct Table {
  // What 4 KB of parameters hold. More tensors take more launches.
  static constexpr int kSize = 3900 / (sizeof(Tensor) + sizeof(Index));

  Tensor tensors[kSize];
  Index first_block[kSize];
  Index stretch, blocks;
  int count;

  static std::vector<Table> of(const Queue& queue, const Tensor* tensors, Index count) {
    constexpr Index kGrain = kTableThreads * kPack<T>;
    Index size = 0;
    for (Index i = 0; i < count; ++i) size += tensors[i].size;
    const Index stretch = std::max<Index>(ceil_div(size, queue.wanted_blocks * kGrain), 1) * kGrain;
    std::vector<Table> tables(ceil_div(count, kSize));
    for (Index i = 0; i < count; ++i) {
      Table& table = tables[i / kSize];
      table.tensors[table.count] = tensors[i];
      table.first_block[table.count++] = table.blocks;
      table.stretch = stretch;
      table.blocks += ceil_div(tensors[i].size, stretch);
    }
    return tables;
  }

  // Calls f(tensor, place) for each of this thread's packs.
  template <class F>
  WG_DEVICE void for_each_pack(Grid grid, F f) const {
    constexpr int N = kPack<T>;
    int i = 0;
    while (i + 1 < count && first_block[i + 1] <= grid.block()) ++i;
    const Tensor tensor = tensors[i];
    const Index begin = (grid.block() - first_block[i]) * stretch;
    const Index end = smaller(tensor.size, begin + stretch);
    for (Index first = begin + threadIdx.x * N; first < end; first += kTableThreads * N)
      f(tensor, PackPlace<T>{first, items_before(end, first, N)});
  }
};

// Launches kernel(grid, table, parts, arguments...) on each table, and adds up the part that each
// block leaves.
template <class T, class Tensor, class Kernel, class... Arguments>
void sum_over_tables(const Queue& queue, Kernel kernel, const Tensor* tensors, Index count, T* out,
                     const Arguments&... arguments) {
  const auto tables = Table<T, Tensor>::of(queue, tensors, count);
  Index blocks = 0;
  for (const auto& table : tables) blocks += table.blocks;
  double* const parts = scratch<double>(queue, blocks);
  double* next = parts;
  for (const auto& table : tables) {
    launch(queue, kernel, table.blocks, kTableThreads, table, next, arguments...);
    next += table.blocks;
  }
  sum_slices(queue, parts, blocks, 1, out);
}

}  // namespace wg::cuda
