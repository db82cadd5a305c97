// Registers the CPU kernels as torch.ops.widegauss_cpu.
#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>

#include "bindings/ops.h"
#include "bindings/products.h"
#include "cpu/kernels.h"

// torch_parallel_for is compiled inside torch, so any compiler gets torch's own threads, with no
// OpenMP flag and no second runtime.
void wg::cpu::run_tasks(Index count, void (*body)(Index, void*), void* context) {
  if (count == 1) return body(0, context);
  std::vector<std::exception_ptr> failures(count);
  auto run = [&](Index begin, Index end) {
    try {
      for (Index task = begin; task < end; ++task) body(task, context);
    } catch (...) {
      failures[begin] = std::current_exception();
    }
  };
  const auto call = [](Index begin, Index end, void* f) {
    (*static_cast<decltype(run)*>(f))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, 1, call, &run) == 0, "torch's thread pool failed");
  for (const auto& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

namespace wg::bindings {
namespace {

struct Cpu {
  static constexpr auto kKey = c10::DispatchKey::CPU;

  explicit Cpu(const Tensor&) {}
  template <class T>
  cpu::Kernels<T> kernels() const {
    return {at::get_num_threads()};
  }
  template <class F>
  static void with_storage(const Tensor& mean, F f) {
    with_real(mean, [&](auto real) { f(real, real); });
  }
  static void check_labels(const Tensor& target, Index classes) {
    const Index* labels = input<Index>(target);
    for (Index i = 0, rows = target.numel(); i < rows; ++i) {
      TORCH_CHECK_VALUE(0 <= labels[i] && labels[i] < classes, "target holds the label ", labels[i],
                        ", but with ", classes, " classes labels run from 0 to ", classes - 1);
    }
  }
};

using Bias = std::optional<Tensor>;

template <class T>
cpu::FirstLayer<T> first_layer(const Tensor& x, const Tensor& mean0, const Tensor& std0,
                               const Bias& bias_mean, const Bias& bias_std, Activation activation) {
  expect_matrix("x", x);
  const auto layer = weights<T>(mean0, std0, x.size(1), x);
  if (bias_mean) expect("bias_mean0", *bias_mean, {layer.outputs}, x);
  if (bias_std) expect("bias_std0", *bias_std, {layer.outputs}, x);
  return {view<T>(x),         x.size(0),         x.size(1), layer,
          view<T>(bias_mean), view<T>(bias_std), activation};
}

std::tuple<Tensor, Tensor> network_moments(const Tensor& x, const Tensor& mean0, const Tensor& std0,
                                           const Tensor& mean1, const Tensor& std1,
                                           const Bias& bias_mean, const Bias& bias_std, Index kind,
                                           double parameter, bool diagonal) {
  Tensor M, Q;
  with_real(x, [&]<class T>(T) {
    const auto in =
        first_layer<T>(x, mean0, std0, bias_mean, bias_std, activation(kind, parameter));
    const auto layer = weights<T>(mean1, std1, in.weights.outputs, x);
    std::tie(M, Q) = allocate_moments(in.rows, mean1, diagonal);
    Cpu(x).kernels<T>().network_moments(in, layer, diagonal, outputs<T>(M, Q));
  });
  return {M, Q};
}

Tensors network_moments_backward(const Tensor& grad_M, const Tensor& grad_Q, const Tensor& x,
                                 const Tensor& mean0, const Tensor& std0, const Tensor& mean1,
                                 const Tensor& std1, const Bias& bias_mean, const Bias& bias_std,
                                 Index kind, double parameter, bool diagonal, Index needs) {
  const Gradients grad({x, mean0, std0, mean1, std1, bias_mean, bias_std}, needs);
  with_real(x, [&]<class T>(T) {
    const auto in =
        first_layer<T>(x, mean0, std0, bias_mean, bias_std, activation(kind, parameter));
    const auto layer = weights<T>(mean1, std1, in.weights.outputs, x);
    const MomentGradients grad_out(grad_M, grad_Q, in.rows, mean1, diagonal);
    Cpu(x).kernels<T>().network_moments_backward(in, layer, grad_out.pointers<T>(),
                                                 {grad.at<T>(0), grad.pair<T>(1), grad.pair<T>(5)},
                                                 grad.pair<T>(3));
  });
  return grad.defined();
}

TORCH_LIBRARY(widegauss_cpu, library) {
  add_shared_ops<Cpu>(library);
  add_op<Cpu>(library, "network_moments", network_moments);
  add_op<Cpu>(library, "network_moments_backward", network_moments_backward);
  add_op<Cpu>(library, "allocate", allocate);
  add_op<Cpu>(library, "matrix_product", matrix_product);
  add_op<Cpu>(library, "mkl_bfloat16_product", mkl_bfloat16_product);
  library.def("is_intel", is_intel);
  library.def("has_mkl", has_mkl);
}

}  // namespace
}  // namespace wg::bindings
