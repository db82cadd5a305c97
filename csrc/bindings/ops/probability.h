// The probability of an error. Each op gives the result and, with `slopes`, each row's
// derivatives by its first two arguments. `first_example` is the number of row 0 in its batch.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

// Room for one result for each row of `first` and, if they are wanted, for its slopes.
struct RowResults {
  Tensor result, grad_first, grad_second;

  RowResults(const Tensor& first, const Tensor& second, bool slopes)
      : result(allocate({first.size(0)}, first)) {
    if (!slopes) return;
    grad_first = allocate(first.sizes(), first);
    grad_second = allocate(second.sizes(), second);
  }
  template <class T>
  Pair<T> slopes() const {
    return outputs<T>(grad_first, grad_second);
  }
  Tensors all() const {
    return grad_first.defined() ? Tensors{result, grad_first, grad_second} : Tensors{result};
  }
};

inline void expect_classes(Index classes, Index points) {
  TORCH_CHECK_VALUE(classes >= 2, "there are ", classes,
                    " classes, but there must be at least two");
  TORCH_CHECK_VALUE(points >= 1, "points is ", points, ", but must be positive");
}

template <class Device>
Tensor checked_labels(const Tensor& target, const Tensor& M) {
  expect("target", target, {M.size(0)}, at::kLong, M);
  Tensor labels = target.contiguous();
  Device::check_labels(labels, M.size(1));
  return labels;
}

// Without `labels`, M and Q are the margins' means and factor.
template <class Device>
Tensors walk_lattice(const Tensor& M, const Tensor& Q, const Tensor& labels, const Tensor& seed,
                     const Tensor& steps, Index points, bool log_correct, bool slopes,
                     Index first_example) {
  const Device device(M);
  const bool factored = !labels.defined();
  const Index rows = M.size(0), size = M.size(1), classes = factored ? size + 1 : size;
  expect_classes(classes, points);
  expect("Q", Q, {rows, size, size}, M);
  expect("seed", seed, {}, at::kLong, M);
  expect("steps", steps, {classes - 2}, at::kLong, M);
  const Tensor dense_M = M.contiguous(), dense_Q = Q.contiguous(), dense_steps = steps.contiguous();
  const RowResults out(M, Q, slopes);
  with_real(M, [&]<class T>(T) {
    const Classification<T> in{.M = input<T>(dense_M),
                               .Q = input<T>(dense_Q),
                               .target = factored ? nullptr : input<Index>(labels),
                               .rows = rows,
                               .classes = classes,
                               .seed = input<Index>(seed),
                               .steps = input<Index>(dense_steps),
                               .points = classes == 2 ? 1 : points,
                               .log_correct = log_correct,
                               .factored = factored,
                               .first_example = first_example};
    device.template kernels<T>().error_probability(in, output<T>(out.result), out.slopes<T>());
  });
  return out.all();
}

template <class Device>
Tensors error_probability(const Tensor& M, const Tensor& Q, const Tensor& target,
                          const Tensor& seed, const Tensor& steps, Index points, bool log_correct,
                          bool slopes) {
  expect_matrix("M", M);
  const Tensor labels = checked_labels<Device>(target, M);
  return walk_lattice<Device>(M, Q, labels, seed, steps, points, log_correct, slopes, 0);
}

// From the margins' means, the tightest first, and the lower Cholesky factor of their covariance.
template <class Device>
Tensors factored_error_probability(const Tensor& means, const Tensor& factor, const Tensor& seed,
                                   const Tensor& steps, Index points, bool log_correct, bool slopes,
                                   Index first_example) {
  expect_matrix("means", means);
  return walk_lattice<Device>(means, factor, Tensor(), seed, steps, points, log_correct, slopes,
                              first_example);
}

template <class Device>
Tensors diagonal_error_probability(const Tensor& M, const Tensor& D, const Tensor& target,
                                   Index points, bool log_correct, bool slopes) {
  const Device device(M);
  expect_matrix("M", M);
  expect_classes(M.size(1), points);
  expect("D", D, M.sizes(), M);
  const Tensor labels = checked_labels<Device>(target, M);
  const Tensor dense_M = M.contiguous(), dense_D = D.contiguous();
  const RowResults out(M, D, slopes);
  with_real(M, [&]<class T>(T) {
    const DiagonalClassification<T> in{input<T>(dense_M), input<T>(dense_D), input<Index>(labels),
                                       M.size(0),         M.size(1),         points,
                                       log_correct};
    device.template kernels<T>().diagonal_error_probability(in, output<T>(out.result),
                                                            out.slopes<T>());
  });
  return out.all();
}

}  // namespace wg::bindings
