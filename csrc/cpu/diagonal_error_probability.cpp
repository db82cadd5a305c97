// A task owns a range of examples, and the lanes of a vector are classes.
#include "cpu/tiles.h"
#include "math/diagonal.h"

namespace wg::cpu {
namespace {

// The Team of math/diagonal.h.
template <class T>
struct Lanes {
  using V = Wide<T>;
  Index classes;

  template <class F>
  WG_INLINE void each(F f) const {
    for (Index k = 0; k < classes; k += V::size) f(k);
  }
  V read(const T* row, Index k, Index label, T other) const {
    const bool has_label = k <= label && label < k + V::size;
    if (!has_label && k + V::size <= classes) return V::load(row + k);
    T lanes[V::size];
    V(other).store(lanes);
    std::copy(row + k, row + std::min(k + V::size, classes), lanes);
    if (has_label) lanes[label - k] = other;
    return V::load(lanes);
  }
  void write(T* row, Index k, V x) const {
    if (k + V::size <= classes) return x.store(row + k);
    T lanes[V::size];
    x.store(lanes);
    std::copy_n(lanes, classes - k, row + k);
  }
  static WG_INLINE V load(const T* at) { return V::load(at); }
  static WG_INLINE void store(T* at, V x) { x.store(at); }
  static WG_INLINE double sum(V x) { return wg::sum(x); }
  static WG_INLINE double highest(V x) { return wg::highest(x); }
  static bool owns(Index) { return true; }
};

}  // namespace

template <class T>
void Kernels<T>::diagonal_error_probability(const DiagonalClassification<T>& in, T* out,
                                            Pair<T> slopes) const {
  const Index q = in.classes, tasks = useful_threads(threads, in.rows * padded<T>(q), 128);
  parallel(tasks, [&](Index task) {
    const Lanes<T> lanes{q};
    Tile<T> workspace(kDiagonalArrays, padded<T>(q));
    const Range rows = share(in.rows, tasks, task);
    for (Index row = rows.begin; row < rows.end; ++row) {
      T* grad_M = slopes.first ? slopes.first + row * q : nullptr;
      T* grad_D = slopes.first ? slopes.second + row * q : nullptr;
      out[row] =
          DiagonalExample(lanes, in, row, workspace.data, workspace.stride).run(grad_M, grad_D);
    }
  });
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
