// A task owns a stretch of the elements. It does not go through `parallel`, which would flush a
// subnormal bound down to zero.
#include "math/kl_inverse.h"

#include "cpu/tiles.h"

namespace wg::cpu {

template <class T>
void Kernels<T>::kl_inverse(const KlInversion<T>& in, T* out, Pair<T> slopes) const {
  const Index tasks = useful_threads(threads, in.size, 256);
  auto body = [&](Index task) {
    const Range range = share(in.size, tasks, task);
    for (Index i = range.begin; i < range.end; ++i) invert_element(in, i, out, slopes);
  };
  const auto call = [](Index task, void* f) { (*static_cast<decltype(body)*>(f))(task); };
  run_tasks(tasks, call, &body);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
