// The expected cross-entropy and the class probabilities. With `slopes`, a loss comes with each
// row's derivatives by the logits' moments.
#pragma once

#include "bindings/ops/probability.h"
#include "math/team.h"

namespace wg::bindings {

inline void expect_logits(const Tensor& M) {
  expect_matrix("M", M);
  expect_classes(M.size(1), 1);
  // The kernels count classes in the lanes of a float32 vector.
  TORCH_CHECK_VALUE(M.size(1) <= 1 << 24, "there are ", M.size(1),
                    " classes, but there may be at most 16,777,216");
}

template <class T>
IndependentLogits<T> independent_logits(DenseInputs<T>& dense, const Tensor& M, const Tensor& D,
                                        bool fine) {
  expect_logits(M);
  return {dense("M", M, M.sizes()), dense("D", D, M.sizes()), M.size(0), M.size(1), fine};
}

inline Tensor dense_labels(const Tensor& target, const Tensor& M) {
  expect("target", target, {M.size(0)}, at::kLong, M);
  return target.contiguous();
}

template <class Device>
Tensors independent_cross_entropy(const Tensor& M, const Tensor& D, const Tensor& target,
                                  Index ignore_index, bool fine, bool slopes) {
  const Device device(M);
  Tensors all;
  with_real(M, [&]<class T>(T) {
    DenseInputs<T> dense(M);
    const auto in = independent_logits(dense, M, D, fine);
    const Tensor labels = dense_labels(target, M);
    const RowResults out(M, D, slopes);
    device.template kernels<T>().independent_cross_entropy(in, {input<Index>(labels), ignore_index},
                                                           output<T>(out.result), out.slopes<T>());
    all = out.all();
  });
  return all;
}

template <class Device>
Tensor independent_probabilities(const Tensor& M, const Tensor& D, bool softmax, bool fine) {
  const Device device(M);
  const Tensor p = allocate(M.sizes(), M);
  with_real(M, [&]<class T>(T) {
    DenseInputs<T> dense(M);
    device.template kernels<T>().independent_probabilities(independent_logits(dense, M, D, fine),
                                                           softmax, output<T>(p));
  });
  return p;
}

template <class Device>
Tensors independent_probabilities_backward(const Tensor& grad_p, const Tensor& M, const Tensor& D,
                                           const Tensor& p, bool softmax, bool fine) {
  const Device device(M);
  const Gradients grad({M, M}, 3);
  with_real(M, [&]<class T>(T) {
    DenseInputs<T> dense(M);
    device.template kernels<T>().independent_probabilities_backward(
        independent_logits(dense, M, D, fine), softmax, dense("the gradient", grad_p, M.sizes()),
        dense("p", p, M.sizes()), grad.pair<T>(0));
  });
  return grad.defined();
}

// D has no columns if Q is the whole covariance. Otherwise Q is a factor.
template <class T>
CorrelatedLogits<T> correlated_logits(DenseInputs<T>& dense, const Tensor& M, const Tensor& Q,
                                      const Tensor& D, const Tensor& normals, Index pairs) {
  expect_logits(M);
  expect_matrix("D", D);
  expect_matrix("normals", normals);
  const bool full = D.size(1) == 0;
  const Index rows = M.size(0), q = M.size(1), rank = full ? q : Q.size(-1);
  const Index own_rows = normals.size(0) - rank, columns = pairs + kMostLanes;
  TORCH_CHECK_VALUE(pairs >= 1 && own_rows >= !full, "there are too few normals");
  return {dense("M", M, M.sizes()),
          dense("Q", Q, {rows, q, rank}),
          full ? nullptr : dense("D", D, M.sizes()),
          rows,
          q,
          rank,
          {dense("normals", normals, {normals.size(0), columns}), columns, 1},
          pairs,
          own_rows};
}

template <class T>
CorrelatedGradient<T> correlated_gradient(const Gradients& grad) {
  return {grad.at<T>(0), grad.at<T>(1), grad.at<T>(2)};
}

template <class Device>
Tensors correlated_cross_entropy(const Tensor& M, const Tensor& Q, const Tensor& D,
                                 const Tensor& target, const Tensor& direction,
                                 const Tensor& offset, const Tensor& normals, Index ignore_index,
                                 Index pairs, bool slopes) {
  const Device device(M);
  Tensors all;
  with_real(M, [&]<class T>(T) {
    DenseInputs<T> dense(M);
    const auto in = correlated_logits(dense, M, Q, D, normals, pairs);
    const Tensor labels = dense_labels(target, M), loss = allocate({in.rows}, M);
    const Tilts<T> tilts{dense("direction", direction, M.sizes()),
                         dense("offset", offset, {in.rows})};
    const Gradients grad({M, Q, D}, slopes ? 7 : 0);
    device.template kernels<T>().correlated_cross_entropy(in, {input<Index>(labels), ignore_index},
                                                          tilts, output<T>(loss),
                                                          correlated_gradient<T>(grad));
    all = grad.defined();
    all.insert(all.begin(), loss);
  });
  return all;
}

// The means of p and of its square. With `tilts`, which are the three tensors of a Tilts for each
// class, also the means on the tilted points.
template <class Device>
Tensors correlated_softmax(const Tensor& M, const Tensor& Q, const Tensor& D, const Tensor& normals,
                           at::TensorList tilts, Index pairs) {
  const Device device(M);
  TORCH_CHECK_VALUE(tilts.empty() || tilts.size() == 3, "there must be no tilts, or three tensors");
  const Gradients out({M, M, M}, tilts.empty() ? 3 : 7);
  with_real(M, [&]<class T>(T) {
    DenseInputs<T> dense(M);
    const auto in = correlated_logits(dense, M, Q, D, normals, pairs);
    Tilts<T> by_class{};
    if (!tilts.empty()) {
      by_class = {dense("direction", tilts[0], {in.rows, in.classes, in.classes}),
                  dense("offset", tilts[1], M.sizes()),
                  dense("powers", tilts[2], {in.rows, in.classes, in.classes})};
    }
    device.template kernels<T>().correlated_softmax(in, by_class,
                                                    {out.at<T>(0), out.at<T>(1), out.at<T>(2)});
  });
  return out.defined();
}

template <class Device>
Tensors correlated_softmax_backward(const Tensor& grad_p, const Tensor& M, const Tensor& Q,
                                    const Tensor& D, const Tensor& normals, Index pairs) {
  const Device device(M);
  const Gradients grad({M, Q, D}, 7);
  with_real(M, [&]<class T>(T) {
    DenseInputs<T> dense(M);
    device.template kernels<T>().correlated_softmax_backward(
        correlated_logits(dense, M, Q, D, normals, pairs), dense("the gradient", grad_p, M.sizes()),
        correlated_gradient<T>(grad));
  });
  return grad.defined();
}

}  // namespace wg::bindings
