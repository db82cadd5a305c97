// Registers the CPU kernels as torch.ops.widegauss_cpu.
#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "bindings/ops.h"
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

// These three write to tensors that they are given.

void matrix_product(const Tensor& left, const Tensor& right, bool square, double scale,
                    const std::optional<Tensor>& times, const Tensor& out, bool add) {
  expect_matrix("left", left), expect_matrix("right", right);
  const Index rows = left.size(0), depth = left.size(1), columns = right.size(1);
  expect("left", left, {rows, depth}, at::kFloat, left);
  expect("right", right, {depth, columns}, left);
  expect("out", out, {rows, columns}, left);
  if (times) expect("times", *times, {rows, columns}, left);
  TORCH_CHECK_VALUE(depth > 0 && out.numel() > 0, "the factors are empty");
  TORCH_CHECK_VALUE(out.stride(1) == 1 && out.stride(0) >= columns, "out must have dense rows");
  cpu::matrix_product({view<float>(left), view<float>(right), view<float>(times), rows, depth,
                       columns, square, add, float(scale), output<float>(out), out.stride(0)},
                      at::get_num_threads());
}

template <class T>
T* dense_output(const char* name, const Tensor& t, at::IntArrayRef shape, const Tensor& like) {
  expect(name, t, shape, like);
  TORCH_CHECK_VALUE(t.is_contiguous(), name, " must be contiguous");
  return output<T>(t);
}

// Owns what a Responses points to.
template <class T>
struct CheckedResponses {
  Tensor response;
  cpu::Responses<T> in;
  std::vector<Index> gram_shape;
  T* gated = nullptr;

  CheckedResponses(const Tensor& variance, const std::optional<Tensor>& slope, const Tensor& G,
                   bool diagonal, const std::optional<Tensor>& gated_tensor)
      : response(G.dim() && G.stride(-1) == 1 ? G : G.contiguous()) {
    expect_matrix("variance", variance);
    TORCH_CHECK_VALUE(G.dim() >= 2, "response must have rows and columns");
    TORCH_CHECK_VALUE(bool(slope) == bool(gated_tensor), "slope and gated go together");
    const Index rows = variance.size(0), q = G.size(-2), units = variance.size(1);
    const bool shared = G.dim() == 2;
    expect("response", G, at::IntArrayRef({rows, q, units}).slice(shared), variance);
    if (slope) {
      expect("slope", *slope, {rows, units}, variance);
      gated = dense_output<T>("gated", *gated_tensor, {rows * q, units}, variance);
    }
    in = {view<T>(variance),
          view<T>(slope),
          input<T>(response),
          shared ? 0 : response.stride(0),
          response.stride(-2),
          rows,
          q,
          units,
          shared,
          diagonal};
    gram_shape = diagonal ? std::vector{rows, q} : std::vector{rows, q, q};
  }
};

void weighted_gram(const Tensor& variance, const std::optional<Tensor>& slope,
                   const Tensor& response, bool diagonal, const Tensor& gram,
                   const std::optional<Tensor>& gated) {
  with_real(variance, [&]<class T>(T) {
    const CheckedResponses<T> layer(variance, slope, response, diagonal, gated);
    T* out = dense_output<T>("gram", gram, layer.gram_shape, variance);
    Cpu(variance).kernels<T>().weighted_gram(layer.in, out, layer.gated);
  });
}

void weighted_gram_backward(const Tensor& grad_gram, const Tensor& variance,
                            const std::optional<Tensor>& slope, const Tensor& response,
                            bool diagonal, const std::optional<Tensor>& gated,
                            const Tensor& grad_variance, const std::optional<Tensor>& grad_slope,
                            const Tensor& grad_response) {
  with_real(variance, [&]<class T>(T) {
    const CheckedResponses<T> layer(variance, slope, response, diagonal, gated);
    expect("the gradient of the result", grad_gram, layer.gram_shape, variance);
    TORCH_CHECK_VALUE(bool(slope) == bool(grad_slope), "slope and grad_slope go together");
    const Tensor incoming =
        (diagonal ? grad_gram : grad_gram.add(grad_gram.transpose(1, 2))).contiguous();
    const cpu::ResponseGradient<T> grad{
        dense_output<T>("grad_variance", grad_variance, variance.sizes(), variance),
        slope ? dense_output<T>("grad_slope", *grad_slope, variance.sizes(), variance) : nullptr,
        dense_output<T>("grad_response", grad_response, response.sizes(), variance)};
    Cpu(variance).kernels<T>().weighted_gram_backward(layer.in, input<T>(incoming), layer.gated,
                                                      grad);
  });
}

bool is_intel() {
#ifdef __x86_64__
  unsigned highest, first, second, third;
  return __get_cpuid(0, &highest, &first, &third, &second) && first == signature_INTEL_ebx;
#else
  return false;
#endif
}

TORCH_LIBRARY(widegauss_cpu, library) {
  add_shared_ops<Cpu>(library);
  add_op<Cpu>(library, "network_moments", network_moments);
  add_op<Cpu>(library, "network_moments_backward", network_moments_backward);
  add_op<Cpu>(library, "allocate", allocate);
  add_op<Cpu>(library, "matrix_product", matrix_product);
  add_op<Cpu>(library, "weighted_gram", weighted_gram);
  add_op<Cpu>(library, "weighted_gram_backward", weighted_gram_backward);
  library.def("is_intel", is_intel);
}

}  // namespace
}  // namespace wg::bindings
