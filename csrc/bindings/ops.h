// The ops that every device has: checks, allocation and registration, written once.
//
// A Device is made from a tensor and lives for one call. It has
//   kernels<T>()                 an object with the methods of cpu/kernels.h
//   with_storage(mean, f)        calls f(S{}, T{}): mean and var hold S, and the arithmetic is in T
//   check_labels(target, q)
// Bit i of `needs` asks a backward op for the gradient of input i.
#pragma once

#include <torch/library.h>

#include "bindings/tensors.h"

namespace wg::bindings {

template <class Device>
struct Ops {
  static std::tuple<Tensor, Tensor> activation_moments(const Tensor& mean, const Tensor& var,
                                                       Index kind, double parameter, bool central) {
    const Device device(mean);
    const Tensor first = allocate(mean.sizes(), mean), second = allocate(mean.sizes(), mean);
    with_real(mean, [&]<class T>(T) {
      device.template kernels<T>().activation_moments(hidden<T>(mean, var, kind, parameter),
                                                      central, outputs<T>(first, second));
    });
    return {first, second};
  }

  static Tensors activation_moments_backward(const Tensor& by_first, const Tensor& by_second,
                                             const Tensor& mean, const Tensor& var, Index kind,
                                             double parameter, bool central, Index needs) {
    const Device device(mean);
    expect("the first gradient", by_first, mean.sizes(), mean);
    expect("the second gradient", by_second, mean.sizes(), mean);
    const Gradients by({mean, var}, needs);
    with_real(mean, [&]<class T>(T) {
      const auto in = hidden<T>(mean, var, kind, parameter);
      device.template kernels<T>().activation_moments_backward(in, central, view<T>(by_first),
                                                               view<T>(by_second), by.pair<T>(0));
    });
    return by.defined();
  }

  static std::tuple<Tensor, Tensor> output_moments(const Tensor& mean, const Tensor& var,
                                                   const Tensor& weight_mean,
                                                   const Tensor& weight_std, Index kind,
                                                   double parameter, bool diagonal) {
    const Device device(mean);
    Tensor M, Q;
    Device::with_storage(mean, [&]<class S, class T>(S, T) {
      const auto in = hidden<S>(mean, var, kind, parameter);
      const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
      std::tie(M, Q) = allocate_moments(in.rows, weight_mean, diagonal);
      device.template kernels<T>().output_moments(in, layer, diagonal, outputs<T>(M, Q));
    });
    return {M, Q};
  }

  static Tensors output_moments_backward(const Tensor& by_M, const Tensor& by_Q, const Tensor& mean,
                                         const Tensor& var, const Tensor& weight_mean,
                                         const Tensor& weight_std, Index kind, double parameter,
                                         bool diagonal, Index needs) {
    const Device device(mean);
    const Gradients by({mean, var, weight_mean, weight_std}, needs);
    Device::with_storage(mean, [&]<class S, class T>(S, T) {
      const auto in = hidden<S>(mean, var, kind, parameter);
      const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
      const MomentGradients by_out(by_M, by_Q, in.rows, weight_mean, diagonal);
      device.template kernels<T>().output_moments_backward(in, layer, by_out.pointers<T>(),
                                                           by.pair<S>(0), by.pair<T>(2));
    });
    return by.defined();
  }

  // The result and, with `slopes`, each row's derivatives by its M and Q.
  static Tensors error_probability(const Tensor& M, const Tensor& Q, const Tensor& target,
                                   const Tensor& seed, const Tensor& steps, Index points,
                                   bool log_correct, bool slopes) {
    const Device device(M);
    expect_matrix("M", M);
    const Index rows = M.size(0), q = M.size(1);
    TORCH_CHECK_VALUE(q >= 2, "M has ", q, " columns, but there must be at least two classes");
    TORCH_CHECK_VALUE(points >= 1, "points is ", points, ", but must be positive");
    expect("Q", Q, {rows, q, q}, M);
    expect("target", target, {rows}, at::kLong, M);
    expect("seed", seed, {}, at::kLong, M);
    expect("steps", steps, {q - 2}, at::kLong, M);
    const Tensor dense[] = {M.contiguous(), Q.contiguous(), target.contiguous(),
                            steps.contiguous()};
    Device::check_labels(dense[2], q);
    const Gradients out({M.select(1, 0), M, Q}, slopes ? 7 : 1);
    with_real(M, [&]<class T>(T) {
      const Classification<T> in{
          input<T>(dense[0]), input<T>(dense[1]),     input<Index>(dense[2]), rows,       q,
          input<Index>(seed), input<Index>(dense[3]), q == 2 ? 1 : points,    log_correct};
      device.template kernels<T>().error_probability(in, out.at<T>(0), out.pair<T>(1));
    });
    return out.defined();
  }

  // Each operand has no dimensions, or the shape that all the others with dimensions have.
  template <class F>
  static void with_kl_operands(Tensors operands, F f) {
    Tensor whole = operands[0];
    for (const Tensor& t : operands) whole = t.dim() > 0 ? t : whole;
    with_real(whole, [&]<class T>(T) {
      KlOperands<T> in{{}, {}, whole.numel()};
      for (int i = 0; i < 4; ++i) {
        in.stride[i] = operands[i].dim() > 0;
        expect("an operand", operands[i], in.stride[i] ? whole.sizes() : at::IntArrayRef{}, whole);
        operands[i] = operands[i].contiguous();
        in.data[i] = input<T>(operands[i]);
      }
      f(in);
    });
  }

  static Tensor gaussian_kl(const Tensor& mean, const Tensor& std, const Tensor& prior_mean,
                            const Tensor& prior_std) {
    const Device device(mean);
    const Tensor out = allocate({}, mean);
    with_kl_operands({mean, std, prior_mean, prior_std}, [&]<class T>(const KlOperands<T>& in) {
      device.template kernels<T>().gaussian_kl(in, output<T>(out));
    });
    return out;
  }

  static Tensors gaussian_kl_backward(const Tensor& by_out, const Tensor& mean, const Tensor& std,
                                      const Tensor& prior_mean, const Tensor& prior_std,
                                      Index needs) {
    const Device device(mean);
    expect("the gradient", by_out, {}, mean);
    const Gradients by({mean, std, prior_mean, prior_std}, needs);
    with_kl_operands({mean, std, prior_mean, prior_std}, [&]<class T>(const KlOperands<T>& in) {
      T* const out[] = {by.at<T>(0), by.at<T>(1), by.at<T>(2), by.at<T>(3)};
      device.template kernels<T>().gaussian_kl_backward(in, input<T>(by_out), out);
    });
    return by.defined();
  }

  // `where` is the stream, and the first example, unit and draw. A counter that wrapped round
  // would repeat draws, so each must fit its 32 bits.
  static Draws draws(const Tensor& seed, at::IntArrayRef where, Index rows, Index units,
                     Index count, const Tensor& beside) {
    expect("seed", seed, {}, at::kLong, beside);
    TORCH_CHECK_VALUE(where.size() == 4 && where[3] % 4 == 0,
                      "the first draw must be a multiple of 4");
    const Index extent[] = {1, rows, units, count};
    for (int i = 0; i < 4; ++i) {
      TORCH_CHECK_VALUE(where[i] >= 0 && extent[i] >= 0 && where[i] <= (Index(1) << 32) - extent[i],
                        "streams, examples, units and draws are numbered from 0 to 2^32");
    }
    return {input<Index>(seed), where[0], where[1], where[2], where[3], count};
  }

  static Tensor standard_normal(const Tensor& seed, at::IntArrayRef where, Index rows, Index count,
                                Index units, at::ScalarType dtype) {
    const Device device(seed);
    const Draws which = draws(seed, where, rows, units, count, seed);
    const Tensor out = at::empty({rows, count, units}, seed.options().dtype(dtype));
    with_real(out, [&]<class T>(T) {
      device.template kernels<T>().standard_normal(rows, units, which, output<T>(out));
    });
    return out;
  }

  static std::tuple<Tensor, Tensor> conditional_moments(const Tensor& mean, const Tensor& var,
                                                        const Tensor& weight_mean,
                                                        const Tensor& weight_std,
                                                        const Tensor& seed, at::IntArrayRef where,
                                                        Index count, Index kind, double parameter) {
    const Device device(mean);
    Tensor centre, spread;
    with_real(mean, [&]<class T>(T) {
      const auto in = hidden<T>(mean, var, kind, parameter);
      const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
      const Draws which = draws(seed, where, in.rows, in.units, count, mean);
      centre = allocate({in.rows, count, layer.outputs}, mean),
      spread = allocate(centre.sizes(), mean);
      device.template kernels<T>().conditional_moments(in, layer, which,
                                                       outputs<T>(centre, spread));
    });
    return {centre, spread};
  }

  // Each schema is inferred from its function.
  template <class F>
  static void add(torch::Library& library, const char* name, F function) {
    library.def(name, torch::dispatch(Device::kKey, function));
  }

  static void add_all(torch::Library& library) {
    add(library, "activation_moments", activation_moments);
    add(library, "activation_moments_backward", activation_moments_backward);
    add(library, "output_moments", output_moments);
    add(library, "output_moments_backward", output_moments_backward);
    add(library, "error_probability", error_probability);
    add(library, "gaussian_kl", gaussian_kl);
    add(library, "gaussian_kl_backward", gaussian_kl_backward);
    add(library, "standard_normal", standard_normal);
    add(library, "conditional_moments", conditional_moments);
  }
};

}  // namespace wg::bindings
