// A task owns a range of examples. math/independent.h says what the lanes of a vector are.
#include "cpu/team.h"
#include "math/independent.h"

namespace wg::cpu {
namespace {

// Calls f(example, row) for every row.
template <class Link, class T, class F>
void each_example(const IndependentLogits<T>& in, Index threads, F f) {
  // No wider than the fewest nodes.
  using Team = VectorTeam<T, Wide<T>::size <= kNodeStep ? 2 : 1>;
  using Batch = NearBatch<T, 128, Team::kSize>;
  const Index stride = padded_for_lanes(in.classes);
  const Index tasks = useful_threads(std::min(threads, std::max<Index>(in.rows, 1)),
                                     in.rows * (in.classes + 200), 8192);
  parallel(tasks, [&](Index task) {
    const Team team;
    const auto batch = std::unique_ptr<Batch>(new Batch);
    const Tile<T> workspace(kIndependentArrays, stride);
    const Tile<std::int32_t> list(1, stride + kMostLanes);
    const Range rows = share(in.rows, tasks, task);
    for (Index row = rows.begin; row < rows.end; ++row)
      f(IndependentExample<T, Team, Link, Batch>(team, in, row, *batch, workspace, list.data), row);
  });
}

template <class T, class F>
void each_example(const IndependentLogits<T>& in, bool softmax, Index threads, F f) {
  softmax ? each_example<Softmax>(in, threads, f) : each_example<Leading>(in, threads, f);
}

}  // namespace

template <class T>
void Kernels<T>::independent_cross_entropy(const IndependentLogits<T>& in, const Labels& labels,
                                           T* out, Pair<T> slopes) const {
  each_example<Softmax>(in, threads, [&](auto example, Index row) {
    out[row] = example.cross_entropy(labels, row, slopes.from(row * in.classes));
  });
}

template <class T>
void Kernels<T>::independent_probabilities(const IndependentLogits<T>& in, bool softmax,
                                           T* out) const {
  each_example(in, softmax, threads,
               [&](auto example, Index row) { example.probabilities(out + row * in.classes); });
}

template <class T>
void Kernels<T>::independent_probabilities_backward(const IndependentLogits<T>& in, bool softmax,
                                                    const T* grad_p, const T* p,
                                                    Pair<T> grad) const {
  each_example(in, softmax, threads, [&](auto example, Index row) {
    const Index first = row * in.classes;
    example.pull_back(grad_p + first, p + first, grad.from(first));
  });
}

template struct Kernels<WG_REAL>;

}  // namespace wg::cpu
