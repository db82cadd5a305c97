// Runs the CPU kernels with no torch, for a build that only an emulator can run. It writes what
// test_toolchains.py computes with the reference, in the same order, as raw floats then doubles.
#include <cstdio>
#include <deque>
#include <vector>

#include "cpu/kernels.h"

using namespace wg;

void wg::cpu::run_tasks(Index count, void (*body)(Index, void*), void* context) {
  for (Index task = 0; task < count; ++task) body(task, context);
}

constexpr Index kRows = 29, kUnits = 301, kInputs = 5, kSeed = 7;

template <class T>
struct Driver {
  const cpu::Kernels<T> kernels{2};
  std::deque<std::vector<T>> inputs, results;

  View<T> normal(Index rows, Index columns, bool positive = false) {
    auto& values = inputs.emplace_back(rows * columns);
    kernels.standard_normal(rows, columns, {&kSeed, Index(inputs.size()), 0, 0, 0, 1},
                            values.data());
    for (T& x : values) x = positive ? T(0.5) + x * x : x;
    return {values.data(), columns, 1};
  }
  T* result(Index size) { return results.emplace_back(size).data(); }
  Pair<T> two(Index size) { return {result(size), result(size)}; }

  void run(int kind, Index q) {
    inputs.clear();
    const Activation phi{kind, 0.5};
    const Hidden<T> hidden{normal(kRows, kUnits), normal(kRows, kUnits, true), kRows, kUnits, phi};
    const Weights<T> top{normal(q, kUnits), normal(q, kUnits, true), q};
    const View<T> x = normal(kRows, kInputs);
    const Weights<T> bottom{normal(kUnits, kInputs), normal(kUnits, kInputs, true), kUnits};
    const cpu::FirstLayer<T> first{x, kRows, kInputs, bottom, {}, {}, phi};

    const Pair<T> out{result(kRows * q), result(kRows * q * q)};
    kernels.output_moments(hidden, top, false, out);
    const OutputGradient<T> grad_out{out.first, out.second, false};
    const Pair<T> grad_hidden = two(kRows * kUnits);
    kernels.output_moments_backward(hidden, top, grad_out, grad_hidden, two(q * kUnits));
    kernels.network_moments(first, top, true, two(kRows * q));
    kernels.conditional_moments(hidden, top, {&kSeed, 0, 0, 0, 0, 6}, two(kRows * 6 * q));

    const std::vector<Index> target(kRows), steps{Index(1) << 27};
    const Classification<T> problem{out.first, out.second,   target.data(),   kRows, q,
                                    &kSeed,    steps.data(), q == 2 ? 1 : 32, true};
    const Pair<T> slopes{result(kRows * q), result(kRows * q * q)};
    kernels.error_probability(problem, result(kRows), slopes);
    kernels.gaussian_kl({{top.mean.data, top.std.data, hidden.mean.data, hidden.var.data},
                         {1, 1, 1, 1},
                         q * kUnits},
                        result(1));
    const Pair<T> by_diagonal = two(kRows * 3);
    kernels.diagonal_error_probability(
        {hidden.mean.data, hidden.var.data, target.data(), kRows, 3, 32, true}, result(kRows),
        by_diagonal);
    const GaussianTensor<T> tensor{top.mean.data,   hidden.mean.data, top.std.data,
                                   hidden.var.data, q * kUnits,       {}};
    kernels.total_gaussian_kl(&tensor, 1, result(1));
    const Pair<T> units = two(kRows * kUnits);
    kernels.layer_moments(hidden, {units.first, units.second, result(kRows * kUnits)});
    kernels.weighted_gram({hidden.var, {}, top.mean.data, 0, kUnits, kRows, q, kUnits, true, false},
                          result(kRows * q * q), nullptr);
  }

  void write() {
    for (int kind = 0; kind < kActivations; ++kind) run(kind, 2 + kind % 2);
    for (const auto& values : results) std::fwrite(values.data(), sizeof(T), values.size(), stdout);
  }
};

int main() {
  Driver<float>().write();
  Driver<double>().write();
}
