// The CPU's matrix products, which write to a tensor that they are given.
#pragma once

#include <ATen/Parallel.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "bindings/tensors.h"
#include "cpu/kernels.h"

// MKL's product of bfloat16 matrices, by columns, into float32. Torch holds MKL on x86, but has no
// op for this. It is null elsewhere.
extern "C" __attribute__((weak, visibility("default"))) void gemm_bf16bf16f32_64(
    const char* transpose_a, const char* transpose_b, const wg::Index* rows,
    const wg::Index* columns, const wg::Index* depth, const float* alpha, const void* a,
    const wg::Index* a_stride, const void* b, const wg::Index* b_stride, const float* beta,
    float* c, const wg::Index* c_stride);

namespace wg::bindings {

inline bool has_mkl() { return gemm_bf16bf16f32_64 != nullptr; }

inline bool is_intel() {
#ifdef __x86_64__
  unsigned highest, first, second, third;
  return __get_cpuid(0, &highest, &first, &third, &second) && first == signature_INTEL_ebx;
#else
  return false;
#endif
}

inline void expect_product(const Tensor& left, const Tensor& right, const Tensor& out) {
  expect_matrix("left", left), expect_matrix("right", right);
  expect("left", left, left.sizes(), at::kFloat, left);
  expect("right", right, {left.size(1), right.size(1)}, left);
  expect("out", out, {left.size(0), right.size(1)}, left);
  TORCH_CHECK_VALUE(left.size(1) > 0 && out.numel() > 0, "the factors are empty");
  TORCH_CHECK_VALUE((out.size(1) == 1 || out.stride(1) == 1) &&
                        (out.size(0) == 1 || out.stride(0) >= out.size(1)),
                    "out must have dense rows");
}

inline void matrix_product(const Tensor& left, const Tensor& right, bool square, double scale,
                           const std::optional<Tensor>& times, const Tensor& out, bool add,
                           bool bfloat16) {
  expect_product(left, right, out);
  if (times) expect("times", *times, out.sizes(), left);
  cpu::matrix_product(
      {view<float>(left), view<float>(right), view<float>(times), out.size(0), left.size(1),
       out.size(1), square, add, bfloat16, float(scale), output<float>(out), out.stride(0)},
      at::get_num_threads());
}

// A factor in bfloat16, stored by rows or by columns as it was.
struct RoundedFactor {
  const char* transpose;
  Index stride;
  Tensor values;

  RoundedFactor(const Tensor& factor, bool square) {
    const bool by_columns = factor.stride(0) == 1;
    const Tensor stored = by_columns ? factor.t() : factor;
    transpose = by_columns ? "T" : "N", stride = ceil_div(stored.size(1), 32) * 32;
    values = allocate({stored.size(0), stride / 2}, factor);
    cpu::round_to_bfloat16(view<float>(stored), stored.size(0), stored.size(1), square,
                           output<std::uint16_t>(values), stride, at::get_num_threads());
  }
};

// out = left right, or with `square` left right^2, from factors that are rounded to bfloat16.
inline void mkl_bfloat16_product(const Tensor& left, const Tensor& right, bool square,
                                 const Tensor& out) {
  TORCH_CHECK(has_mkl(), "this torch was built without MKL");
  expect_product(left, right, out);
  const RoundedFactor a(right, square), b(left, false);  // by columns, it is the transpose
  const Index rows = out.size(1), columns = out.size(0), depth = left.size(1);
  const Index stride = out.stride(0);
  const float one = 1, zero = 0;
  gemm_bf16bf16f32_64(a.transpose, b.transpose, &rows, &columns, &depth, &one,
                      a.values.const_data_ptr(), &a.stride, b.values.const_data_ptr(), &b.stride,
                      &zero, output<float>(out), &stride);
}

}  // namespace wg::bindings
