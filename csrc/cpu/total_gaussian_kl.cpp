// A task owns the same share of every tensor. Sums move to float64 after each short block.
#include "cpu/tiles.h"
#include "math/kl.h"

namespace wg::cpu {
namespace {

constexpr Index kBlock = 512, kGrain = 32768;

// A stretch of one tensor that can be read in whole vectors. The padding is zero, which adds
// nothing to the KL.
template <class T>
struct Stretch {
  Index first, count;
  const T *mean, *prior_mean, *log_std_ratio;
};

template <class T>
Index tasks_for(const GaussianTensor<T>* tensors, Index count, Index threads) {
  Index size = 0;
  for (Index i = 0; i < count; ++i) size += tensors[i].size;
  return useful_threads(threads, size, kGrain);
}

// Calls body(task, tensor, stretch) for every block of every tensor.
template <class T, class F>
void over_stretches(const GaussianTensor<T>* tensors, Index count, Index tasks, F body) {
  parallel(tasks, [&](Index task) {
    Tile<T> copies(3, kBlock);
    for (const GaussianTensor<T>* tensor = tensors; tensor < tensors + count; ++tensor) {
      const Range range = share(tensor->size, tasks, task, kBlock);
      for (Index first = range.begin; first < range.end; first += kBlock) {
        const Index length = std::min(kBlock, range.end - first);
        const auto read = [&](const T* from, int copy) {
          return from ? window<T>({from, 0, 1}, 0, 1, first, length, {copies[copy], 0}).data : from;
        };
        body(task, *tensor,
             Stretch<T>{first, length, read(tensor->mean, 0), read(tensor->prior_mean, 1),
                        read(tensor->log_std_ratio, 2)});
      }
    }
  });
}

// to[j] = value(j), a vector at a time.
template <class T, class F>
WG_INLINE void write(T* to, Index count, F value) {
  using V = Wide<T>;
  Index j = 0;
  for (; j + V::size <= count; j += V::size) value(j).store(to + j);
  if (j == count) return;
  T last[V::size];
  value(j).store(last);
  std::copy_n(last, count - j, to + j);
}

}  // namespace

template <class T>
void Kernels<T>::total_gaussian_kl(const GaussianTensor<T>* tensors, Index count, T* out) const {
  using V = Wide<T>;
  const Index tasks = tasks_for(tensors, count, threads);
  Tile<double> sums(tasks, 1);  // a cache line for each task
  sums.clear(tasks);
  over_stretches(
      tensors, count, tasks, [&](Index task, const GaussianTensor<T>& tensor, const Stretch<T> x) {
        const V inverse(inverse_of_prior_std(*tensor.prior_std));
        V block(0);
        for (Index j = 0; j < x.count; j += V::size) {
          block = block + kl_of_means(V::load(x.mean + j), V::load(x.prior_mean + j), inverse);
          if (x.log_std_ratio) block = block + kl_of_log_ratio(V::load(x.log_std_ratio + j));
        }
        *sums[task] += sum(block);
      });
  double total = 0;
  for (Index task = 0; task < tasks; ++task) total += *sums[task];
  *out = T(total);
}

template <class T>
void Kernels<T>::total_gaussian_kl_backward(const GaussianTensor<T>* tensors, Index count,
                                            const T* grad_out) const {
  using V = Wide<T>;
  const Index tasks = tasks_for(tensors, count, threads);
  over_stretches(
      tensors, count, tasks, [&](Index, const GaussianTensor<T>& tensor, const Stretch<T> x) {
        const V scale(*grad_out), inverse(inverse_of_prior_std(*tensor.prior_std));
        write(tensor.grad.first + x.first, x.count, [&](Index j) {
          return scale * kl_slope_of_means(V::load(x.mean + j), V::load(x.prior_mean + j), inverse);
        });
        if (!x.log_std_ratio) return;
        write(tensor.grad.second + x.first, x.count,
              [&](Index j) { return scale * kl_slope_of_log_ratio(V::load(x.log_std_ratio + j)); });
      });
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
