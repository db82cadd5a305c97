// Between tensors and the kernels' plain pointers. The Python layer explains bad input to users;
// the checks here keep a direct call to an op from reading out of bounds.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <optional>
#include <vector>

#include "arguments.h"
#include "bindings/pages.h"

namespace wg::bindings {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Calls f(float{}) or f(double{}).
template <class F>
void with_real(const Tensor& like, F f) {
  if (like.scalar_type() == at::kDouble) return f(double{});
  TORCH_CHECK_TYPE(like.scalar_type() == at::kFloat, "expected float32 or float64, got ",
                   like.scalar_type());
  f(float{});
}

inline void expect(const char* name, const Tensor& t, at::IntArrayRef shape, at::ScalarType dtype,
                   const Tensor& beside) {
  TORCH_CHECK_VALUE(t.sizes() == shape, name, " has shape ", t.sizes(), ", but must have ", shape);
  TORCH_CHECK_TYPE(t.scalar_type() == dtype, name, " is ", t.scalar_type(), ", but must be ",
                   dtype);
  TORCH_CHECK_VALUE(t.device() == beside.device(), name, " is on ", t.device(), ", but must be on ",
                    beside.device());
}

inline void expect(const char* name, const Tensor& t, at::IntArrayRef shape, const Tensor& like) {
  expect(name, t, shape, like.scalar_type(), like);
}

inline void expect_matrix(const char* name, const Tensor& t) {
  TORCH_CHECK_VALUE(t.dim() == 2, name, " has shape ", t.sizes(), ", but must be a matrix");
}

template <class T>
const T* input(const Tensor& t) {
  return static_cast<const T*>(t.const_data_ptr());
}

template <class T>
T* output(const Tensor& t) {
  return t.defined() ? static_cast<T*>(t.mutable_data_ptr()) : nullptr;
}

template <class T>
T* dense_output(const char* name, const Tensor& t, at::IntArrayRef shape, const Tensor& like) {
  expect(name, t, shape, like);
  TORCH_CHECK_VALUE(t.is_contiguous(), name, " must be contiguous");
  return output<T>(t);
}

// Checks inputs and gives their numbers, in contiguous copies that it owns if need be.
template <class T>
class DenseInputs {
  Tensor like_;
  Tensors dense_;

 public:
  explicit DenseInputs(const Tensor& like) : like_(like) {}
  const T* operator()(const char* name, const Tensor& t, at::IntArrayRef shape) {
    expect(name, t, shape, like_);
    return input<T>(dense_.emplace_back(t.contiguous()));
  }
};

template <class T>
Pair<T> outputs(const Tensor& first, const Tensor& second) {
  return {output<T>(first), output<T>(second)};
}

// A matrix, or a vector as a column.
template <class T>
View<T> view(const std::optional<Tensor>& t) {
  if (!t) return {nullptr, 0, 0};
  return {input<T>(*t), t->stride(0), t->dim() == 2 ? t->stride(1) : 0};
}

inline Tensor allocate(at::IntArrayRef shape, const Tensor& like) {
  Tensor out = at::empty(shape, like.options());
  if (out.is_cpu()) prepare_pages(out.mutable_data_ptr(), out.nbytes());
  return out;
}

// A gradient for each input whose bit is set in `needs`; the others stay undefined.
class Gradients {
  Tensors all_;

 public:
  Gradients(std::initializer_list<std::optional<Tensor>> inputs, Index needs) {
    for (const auto& t : inputs) {
      const bool needed = t && (needs >> all_.size() & 1);
      all_.push_back(needed ? allocate(t->sizes(), *t) : Tensor());
    }
  }
  template <class T>
  T* at(int i) const {
    return output<T>(all_[i]);
  }
  template <class T>
  Pair<T> pair(int i) const {
    return {at<T>(i), at<T>(i + 1)};
  }
  Tensors defined() const {
    Tensors out;
    for (const Tensor& t : all_) {
      if (t.defined()) out.push_back(t);
    }
    return out;
  }
};

inline Activation activation(Index kind, double parameter) {
  const Activation phi(kind, parameter);
  TORCH_CHECK_VALUE(phi.kind >= 0, "there is no activation number ", kind);
  return phi;
}

template <class S>
Hidden<S> hidden(const Tensor& mean, const Tensor& var, Index kind, double parameter) {
  expect_matrix("mean", mean);
  expect("var", var, mean.sizes(), mean);
  return {view<S>(mean), view<S>(var), mean.size(0), mean.size(1), activation(kind, parameter)};
}

// A layer that takes the columns of `below`.
template <class T>
Weights<T> weights(const Tensor& mean, const Tensor& std, Index inputs, const Tensor& below) {
  constexpr auto dtype = c10::CppTypeToScalarType<T>::value;
  expect_matrix("weight_mean", mean);
  expect("weight_mean", mean, {mean.size(0), inputs}, dtype, below);
  expect("weight_std", std, mean.sizes(), dtype, below);
  return {view<T>(mean), view<T>(std), mean.size(0)};
}

// Room for M and Q.
inline std::tuple<Tensor, Tensor> allocate_moments(Index rows, const Tensor& weight_mean,
                                                   bool diagonal) {
  const Index q = weight_mean.size(0);
  TORCH_CHECK_VALUE(q > 0, "weight_mean has no rows, but there must be at least one output");
  return {allocate({rows, q}, weight_mean),
          diagonal ? allocate({rows, q}, weight_mean) : allocate({rows, q, q}, weight_mean)};
}

// Owns what an OutputGradient points to.
struct MomentGradients {
  Tensor M, Q;
  bool diagonal;

  MomentGradients(const Tensor& grad_M, const Tensor& grad_Q, Index rows, const Tensor& weight_mean,
                  bool diagonal)
      : diagonal(diagonal) {
    const Index q = weight_mean.size(0);
    TORCH_CHECK_VALUE(q > 0, "weight_mean has no rows, but there must be at least one output");
    expect("the gradient of M", grad_M, {rows, q}, weight_mean);
    if (diagonal)
      expect("the gradient of Q", grad_Q, {rows, q}, weight_mean);
    else
      expect("the gradient of Q", grad_Q, {rows, q, q}, weight_mean);
    M = grad_M.contiguous();
    Q = (diagonal ? grad_Q : grad_Q.add(grad_Q.transpose(1, 2))).contiguous();
  }
  template <class T>
  OutputGradient<T> pointers() const {
    return {input<T>(M), input<T>(Q), diagonal};
  }
};

}  // namespace wg::bindings
