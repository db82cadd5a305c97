// A task owns a range of examples, and the lanes of a vector are points.
#include "cpu/team.h"
#include "math/correlated.h"

namespace wg::cpu {
namespace {

constexpr Index kTileBytes = 128 << 10;  // a few tiles stay in the second cache

// Calls f(example, row) for every row.
template <class T, class F>
void each_example(const CorrelatedLogits<T>& in, Index tiles, Index threads, F f) {
  const CorrelatedLayout layout(in, kTileBytes / sizeof(T), tiles);
  const Index tasks = useful_threads(std::min(threads, std::max<Index>(in.rows, 1)),
                                     in.rows * in.classes * in.pairs, 16384);
  parallel(tasks, [&](Index task) {
    const VectorTeam<T, 2> team;
    const Tile<T> memory(1, layout.size);
    const Tile<std::int32_t> list(1, in.classes);
    const Range rows = share(in.rows, tasks, task);
    for (Index row = rows.begin; row < rows.end; ++row)
      f(CorrelatedExample(team, in, row, layout, memory.data, list.data), row);
  });
}

}  // namespace

template <class T>
void Kernels<T>::correlated_cross_entropy(const CorrelatedLogits<T>& in, const Labels& labels,
                                          const Tilts<T>& tilts, T* out,
                                          const CorrelatedGradient<T>& slopes) const {
  each_example(in, slopes.M ? kGradientTiles : 1, threads, [&](auto example, Index row) {
    out[row] = example.cross_entropy(labels, tilts, slopes);
  });
}

template <class T>
void Kernels<T>::correlated_softmax(const CorrelatedLogits<T>& in, const Tilts<T>& tilts,
                                    const SoftmaxAverages<T>& out) const {
  each_example(in, out.tilted ? kTiltedTiles : 1, threads,
               [&](auto example, Index) { example.probabilities(tilts, out); });
}

template <class T>
void Kernels<T>::correlated_softmax_backward(const CorrelatedLogits<T>& in, const T* grad_p,
                                             const CorrelatedGradient<T>& grad) const {
  each_example(in, kGradientTiles, threads,
               [&](auto example, Index) { example.pull_back(grad_p, grad); });
}

template struct Kernels<WG_REAL>;

}  // namespace wg::cpu
