// Counter-based draws.
#pragma once

#include "bindings/tensors.h"

namespace wg::bindings {

// `where` is the stream, and the first example, unit and draw. A counter that wrapped round
// would repeat draws, so each must fit its 32 bits.
inline Draws draws(const Tensor& seed, at::IntArrayRef where, Index rows, Index units, Index count,
                   const Tensor& beside) {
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

template <class Device>
Tensor standard_normal(const Tensor& seed, at::IntArrayRef where, Index rows, Index count,
                       Index units, at::ScalarType dtype) {
  const Device device(seed);
  const Draws which = draws(seed, where, rows, units, count, seed);
  const Tensor out = at::empty({rows, count, units}, seed.options().dtype(dtype));
  with_real(out, [&]<class T>(T) {
    device.template kernels<T>().standard_normal(rows, units, which, output<T>(out));
  });
  return out;
}

template <class Device>
std::tuple<Tensor, Tensor> conditional_moments(const Tensor& mean, const Tensor& var,
                                               const Tensor& weight_mean, const Tensor& weight_std,
                                               const Tensor& seed, at::IntArrayRef where,
                                               Index count, Index kind, double parameter) {
  const Device device(mean);
  Tensor centre, spread;
  with_real(mean, [&]<class T>(T) {
    const auto in = hidden<T>(mean, var, kind, parameter);
    const auto layer = weights<T>(weight_mean, weight_std, in.units, mean);
    const Draws which = draws(seed, where, in.rows, in.units, count, mean);
    centre = allocate({in.rows, count, layer.outputs}, mean);
    spread = allocate({in.rows, count, layer.outputs}, mean);
    device.template kernels<T>().conditional_moments(in, layer, which, outputs<T>(centre, spread));
  });
  return {centre, spread};
}

}  // namespace wg::bindings
