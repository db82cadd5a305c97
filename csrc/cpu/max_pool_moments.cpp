// A task owns a range of windows, or going back of planes. The lanes of a vector are windows.
#include "cpu/team.h"
#include "math/maximum.h"

namespace wg::cpu {
namespace {

// Calls f(maximum, first window, windows, offsets) for each vector of the windows in `range`.
// offsets[tap][lane] is into the whole input, or is -1.
template <class T, class F>
void each_vector(const Pooling<T>& in, Range range, F f) {
  using V = Wide<T>;
  const Index taps = in.taps();
  const Tile<T> means(taps, V::size), variances(taps, V::size);
  const Tile<Index> offsets(taps, V::size);
  const auto each = [&](auto visit) {
    for (Index tap = 0; tap < taps; ++tap) visit(tap, V::load(means[tap]), V::load(variances[tap]));
  };
  const auto skips = [](auto mask) { return !any(mask); };
  Index place[3], plane = in.locate(range.begin, place);
  for (Index first = range.begin; first < range.end; first += V::size) {
    const Index count = std::min<Index>(V::size, range.end - first);
    for (Index lane = 0; lane < V::size; ++lane) {
      each_tap(in.axes, place, [&](Index tap, Index offset) {
        const Index at = offset < 0 || lane >= count ? -1 : plane * in.plane_size() + offset;
        offsets[tap][lane] = at;
        means[tap][lane] = at < 0 ? T(kNeverLargest) : in.mean[at];
        variances[tap][lane] = at < 0 ? 0 : in.var[at];
      });
      int axis = 2;
      for (; axis >= 0 && ++place[axis] == in.axes[axis].windows; --axis) place[axis] = 0;
      plane += axis < 0;
    }
    Maximum<V, decltype(each), decltype(skips)> maximum(each, skips, in.rule, in.nodes);
    f(maximum, first, count, offsets);
  }
}

}  // namespace

template <class T>
void Kernels<T>::max_pool_moments(const Pooling<T>& in, Pair<T> out) const {
  const VectorTeam<T, 2> team;
  const Index windows = in.planes * in.windows(), tasks = useful_threads(threads, windows, 512);
  parallel(tasks, [&](Index task) {
    each_vector(in, share(windows, tasks, task),
                [&](auto& maximum, Index first, Index count, auto&) {
                  team.write(out.first + first, 0, count, maximum.mean());
                  team.write(out.second + first, 0, count, maximum.variance());
                });
  });
}

template <class T>
void Kernels<T>::max_pool_moments_backward(const Pooling<T>& in, const T* grad_mean,
                                           const T* grad_var, Pair<T> grad) const {
  const VectorTeam<T, 2> team;
  using V = Wide<T>;
  const Index tasks = useful_threads(threads, in.planes * in.windows(), 512);
  parallel(tasks, [&](Index task) {
    const Range planes = share(in.planes, tasks, task);
    for (T* to : {grad.first, grad.second})
      std::fill(to + planes.begin * in.plane_size(), to + planes.end * in.plane_size(), T(0));
    const Tile<T> by_mean(in.taps(), V::size), by_var(in.taps(), V::size);
    const auto scatter = [&](auto& maximum, Index first, Index count, const Block<Index>& offsets) {
      for (Index tap = 0; tap < in.taps(); ++tap) V(0).store(by_mean[tap]), V(0).store(by_var[tap]);
      maximum.pull_back(team.read(grad_mean + first, 0, count, 0),
                        team.read(grad_var + first, 0, count, 0), [&](Index tap, V mean, V var) {
                          (V::load(by_mean[tap]) + mean).store(by_mean[tap]);
                          (V::load(by_var[tap]) + var).store(by_var[tap]);
                        });
      for (Index tap = 0; tap < in.taps(); ++tap) {
        for (Index lane = 0; lane < count; ++lane) {
          const Index at = offsets[tap][lane];
          if (at >= 0) grad.first[at] += by_mean[tap][lane], grad.second[at] += by_var[tap][lane];
        }
      }
    };
    each_vector(in, {planes.begin * in.windows(), planes.end * in.windows()}, scatter);
  });
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
