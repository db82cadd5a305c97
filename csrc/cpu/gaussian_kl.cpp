// A task owns a stretch of the elements. Sums move to float64 after each short block.
#include <array>

#include "cpu/tiles.h"
#include "math/kl.h"

namespace wg::cpu {
namespace {

constexpr Index kBlock = 512, kGrain = 32768;
using Sums = std::array<double, 4>;

// Adds up, in a fixed order, what body(first, count, operands, scratch, sums) finds in each block.
// The padding is a pair of equal Gaussians, whose KL and gradients are zero.
template <class T, class F>
Sums over_blocks(const KlOperands<T>& in, int threads, F body) {
  const Index tasks = useful_threads(threads, in.size, kGrain);
  std::vector<Sums> partial(tasks);
  parallel(tasks, [&](Index task) {
    Tile<T> copies(4, kBlock), scratch(4, kBlock);
    Sums sums{};
    const Range range = share(in.size, tasks, task, kBlock);
    for (Index first = range.begin; first < range.end; first += kBlock) {
      const Index count = std::min(kBlock, range.end - first);
      const T* operands[4];
      for (int i = 0; i < 4; ++i) {
        const bool filled = in.stride[i] == 0 && first > range.begin;
        operands[i] =
            filled
                ? copies[i]
                : window<T>({in.data[i], 0, in.stride[i]}, 0, 1, first, count, {copies[i], 0}).data;
        std::fill(copies[i] + count, copies[i] + padded<T>(count), T(i % 2));
      }
      body(first, count, operands, scratch, sums);
    }
    partial[task] = sums;
  });
  Sums total{};
  for (const Sums& sums : partial) WG_EACH(4) total[k] += sums[k];
  return total;
}

// The vector log takes normal numbers only; anything else goes the scalar way.
template <class T>
WG_INLINE Wide<T> of_stds(const T* std, const T* prior_std) {
  using V = Wide<T>;
  const V s = V::load(std), prior = V::load(prior_std), ratio = s / prior;
  if (!any(ratio < V(1e-30)) && !any(ratio > V(1e18))) return kl_of_stds(s, prior);
  T lanes[V::size];
  for (int i = 0; i < V::size; ++i) lanes[i] = T(kl_of_stds<double>(std[i], prior_std[i]));
  return V::load(lanes);
}

}  // namespace

template <class T>
void Kernels<T>::gaussian_kl(const KlOperands<T>& in, T* out) const {
  using V = Wide<T>;
  const bool one_std = in.stride[1] == 0 && in.stride[3] == 0;
  double total =
      over_blocks(in, threads, [&](Index, Index count, const T* const* x, Tile<T>&, Sums& sums) {
        V block(0);
        for (Index j = 0; j < count; j += V::size) {
          block =
              block + kl_of_means(V::load(x[0] + j), V::load(x[2] + j), V(1) / V::load(x[3] + j));
          if (!one_std) block = block + of_stds(x[1] + j, x[3] + j);
        }
        sums[0] += sum(block);
      })[0];
  if (one_std && in.size > 0)
    total += double(in.size) * kl_of_stds<double>(*in.data[1], *in.data[3]);
  *out = T(total);
}

template <class T>
void Kernels<T>::gaussian_kl_backward(const KlOperands<T>& in, const T* grad_out,
                                      T* const grad_operand[4]) const {
  using V = Wide<T>;
  const bool stds = grad_operand[1] || grad_operand[3];
  const Sums total = over_blocks(
      in, threads, [&](Index first, Index count, const T* const* x, Tile<T>& grad, Sums& sums) {
        const V scale(*grad_out);
        const auto sweep = [&](auto with_stds) {
          for (Index j = 0; j < count; j += V::size) {
            const auto g = kl_gradient(V::load(x[0] + j), V::load(x[1] + j), V::load(x[2] + j),
                                       V::load(x[3] + j));
            (scale * g.mean).store(grad[0] + j);
            (-scale * g.mean).store(grad[2] + j);
            if constexpr (with_stds) {
              (scale * g.std).store(grad[1] + j);
              (scale * g.prior_std).store(grad[3] + j);
            }
          }
        };
        stds ? sweep(std::true_type{}) : sweep(std::false_type{});
        for (int i = 0; i < 4; ++i) {
          if (!grad_operand[i]) continue;
          if (in.stride[i] != 0) {
            std::copy_n(grad[i], count, grad_operand[i] + first);
            continue;
          }
          V block(0);
          for (Index j = 0; j < count; j += V::size) block = block + V::load(grad[i] + j);
          sums[i] += sum(block);
        }
      });
  for (int i = 0; i < 4; ++i) {
    if (grad_operand[i] && in.stride[i] == 0) *grad_operand[i] = T(total[i]);
  }
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
