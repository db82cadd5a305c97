// Calls the kernels for emulator.py, which stands where the bindings do. A request is a line
//   op precision wanted_blocks grid_limit reversed parameter count integers... count
// and then, for each matrix, a line
//   element_bytes rows columns row_stride column_stride offset is_output
// and an input's elements in row order. The reply is the outputs' bytes.
//
// bench/simulator.py compiles this file with nvcc, and without the shim.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string_view>
#include <vector>

#include "cuda/kernels.h"
#ifndef __CUDACC__
#include "cuda/platform.h"
#endif

namespace {

using namespace wg;

Index read_integer() {
  long long value;
  if (std::scanf("%lld", &value) != 1) std::abort();
  return value;
}

// Exactly as large as asked, so that AddressSanitizer guards its ends, and full of NaN. A huge
// one is only reserved.
class Memory {
  Index bytes_;
  bool huge_ = bytes_ > (1 << 30);

 public:
  char* const data =
      static_cast<char*>(huge_ ? mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                               : std::memset(std::malloc(bytes_), 0xff, bytes_));

  explicit Memory(Index bytes) : bytes_(bytes) {}
  Memory(const Memory&) = delete;
  ~Memory() { huge_ ? void(munmap(data, bytes_)) : std::free(data); }

#ifdef __CUDACC__
  char* upload() const {
    void* copy = nullptr;
    if (bytes_ == 0) return data;
    if (cudaMalloc(&copy, bytes_) || cudaMemcpy(copy, data, bytes_, cudaMemcpyHostToDevice))
      std::abort();
    return static_cast<char*>(copy);
  }
  void download(const char* copy) const {
    if (bytes_ > 0 && cudaMemcpy(data, copy, bytes_, cudaMemcpyDeviceToHost)) std::abort();
  }
#else
  char* upload() const { return data; }
  void download(const char*) const {}
#endif
};

struct Matrix {
  const Index element = read_integer(), rows = read_integer(), columns = read_integer();
  const Index row_stride = read_integer(), column_stride = read_integer();
  const Index offset = read_integer(), is_output = read_integer();
  const Memory memory{element * (rows * columns == 0 ? 0 : offset + at(rows - 1, columns - 1) + 1)};
  char* const data = element == 0 ? nullptr : memory.data + offset * element;
  char* on_device;  // all of `memory`

  Matrix() {
    std::getchar();
    for (Index i = 0; !is_output && i < rows * columns; ++i) {
      char* place = data + element * at(i / columns, i % columns);
      if (std::fread(place, element, 1, stdin) != 1) std::abort();
    }
    on_device = memory.upload();
  }
  Index at(Index row, Index column) const { return row * row_stride + column * column_stride; }
};

struct Request final : cuda::Queue {
  double parameter;
  Index integers[16];
  std::deque<Matrix> matrices;
  mutable std::deque<Memory> temporary;

  Request() {
    wanted_blocks = read_integer(), grid_limit = read_integer();
    [[maybe_unused]] const bool reversed = read_integer();
#ifndef __CUDACC__
    shim::set_reversed(reversed);
#endif
    if (std::scanf("%lf", &parameter) != 1) std::abort();
    for (Index i = 0, count = read_integer(); i < count; ++i) integers[i] = read_integer();
    for (Index count = read_integer(); count > 0; --count) matrices.emplace_back();
  }
  void* scratch(Index bytes) const override { return temporary.emplace_back(bytes).upload(); }

  template <class T>
  T* pointer(int i) const {
    const Matrix& m = matrices[i];
    return m.data ? reinterpret_cast<T*>(m.on_device + m.offset * m.element) : nullptr;
  }
  template <class T>
  Pair<T> pair(int i) const {
    return {pointer<T>(i), pointer<T>(i + 1)};
  }
  template <class T>
  View<T> view(int i) const {
    return {pointer<T>(i), matrices[i].row_stride, matrices[i].column_stride};
  }
  template <class T>
  Weights<T> weights(int i) const {
    return {view<T>(i), view<T>(i + 1), matrices[i].rows};
  }
  template <class S>
  Hidden<S> hidden(int i) const {
    const Activation activation{int(integers[0]), parameter};
    return {view<S>(i), view<S>(i + 1), matrices[i].rows, matrices[i].columns, activation};
  }
  template <class T>
  Classification<T> classification(int i) const {
    return {pointer<T>(i),         pointer<T>(i + 1),   pointer<Index>(i + 2),
            matrices[i].rows,      matrices[i].columns, pointer<Index>(i + 3),
            pointer<Index>(i + 4), integers[0],         integers[1] != 0};
  }
  template <class T>
  KlOperands<T> operands(int first) const {
    KlOperands<T> in{{}, {}, integers[0]};
    for (int i = 0; i < 4; ++i) in.data[i] = pointer<T>(first + i), in.stride[i] = integers[1 + i];
    return in;
  }
  // Six matrices for each tensor: its four inputs, and room for two gradients.
  template <class T>
  std::vector<GaussianTensor<T>> gaussians(int first, int count) const {
    std::vector<GaussianTensor<T>> tensors;
    for (int i = 0; i < count; ++i) {
      const int in = first + 4 * i, out = first + 4 * count + 2 * i;
      tensors.push_back({pointer<T>(in), pointer<T>(in + 1), pointer<T>(in + 2), pointer<T>(in + 3),
                         matrices[in].rows * matrices[in].columns, pair<T>(out)});
    }
    return tensors;
  }
  Draws draws(int seed, const Index* n) const {
    return {pointer<Index>(seed), n[0], n[1], n[2], n[3], n[4]};
  }
};

template <class S, class T>
void call(std::string_view op, const Request& r) {
  const cuda::Kernels<T> kernels{r};
  const Index* n = r.integers;
  if (op == "activation_moments") {
    kernels.activation_moments(r.hidden<T>(0), n[1], r.pair<T>(2));
  } else if (op == "activation_moments_backward") {
    kernels.activation_moments_backward(r.hidden<T>(2), n[1], r.view<T>(0), r.view<T>(1),
                                        r.pair<T>(4));
  } else if (op == "layer_moments") {
    kernels.layer_moments(r.hidden<T>(0), {r.pointer<T>(2), r.pointer<T>(3), r.pointer<T>(4)});
  } else if (op == "layer_moments_backward") {
    kernels.layer_moments_backward(r.hidden<T>(3), {r.view<T>(0), r.view<T>(1), r.view<T>(2)},
                                   r.pair<T>(5));
  } else if (op == "output_moments") {
    kernels.output_moments(r.hidden<S>(0), r.weights<T>(2), n[1], r.pair<T>(4));
  } else if (op == "output_moments_backward") {
    kernels.output_moments_backward(r.hidden<S>(2), r.weights<T>(4),
                                    {r.pointer<T>(0), r.pointer<T>(1), n[1] != 0}, r.pair<S>(6),
                                    r.pair<T>(8));
  } else if (op == "error_probability") {
    kernels.error_probability(r.classification<T>(0), r.pointer<T>(5), r.pair<T>(6));
  } else if (op == "factored_error_probability") {
    Classification<T> in = r.classification<T>(0);
    in.classes += 1, in.factored = true, in.first_example = n[2];
    kernels.error_probability(in, r.pointer<T>(5), r.pair<T>(6));
  } else if (op == "diagonal_error_probability") {
    kernels.diagonal_error_probability({r.pointer<T>(0), r.pointer<T>(1), r.pointer<Index>(2),
                                        r.matrices[0].rows, r.matrices[0].columns, n[0], n[1] != 0},
                                       r.pointer<T>(3), r.pair<T>(4));
  } else if (op == "total_gaussian_kl") {
    kernels.total_gaussian_kl(r.gaussians<T>(0, n[0]).data(), n[0], r.pointer<T>(6 * n[0]));
  } else if (op == "total_gaussian_kl_backward") {
    kernels.total_gaussian_kl_backward(r.gaussians<T>(1, n[0]).data(), n[0], r.pointer<T>(0));
  } else if (op == "kl_inverse") {
    kernels.kl_inverse({r.pointer<T>(0), r.pointer<T>(1), n[0], n[1] != 0, r.parameter, n[2]},
                       r.pointer<T>(2), r.pair<T>(3));
  } else if (op == "gaussian_kl") {
    kernels.gaussian_kl(r.operands<T>(0), r.pointer<T>(4));
  } else if (op == "gaussian_kl_backward") {
    T* const grad[] = {r.pointer<T>(5), r.pointer<T>(6), r.pointer<T>(7), r.pointer<T>(8)};
    kernels.gaussian_kl_backward(r.operands<T>(1), r.pointer<T>(0), grad);
  } else if (op == "standard_normal") {
    kernels.standard_normal(n[0], n[1], r.draws(0, n + 2), r.pointer<T>(1));
  } else if (op == "conditional_moments") {
    kernels.conditional_moments(r.hidden<T>(0), r.weights<T>(2), r.draws(4, n + 1), r.pair<T>(5));
  } else {
    std::abort();
  }
}

}  // namespace

int main() {
  for (char op[64], name[16]; std::scanf("%63s %15s", op, name) == 2;) {
    const Request request;
    const std::string_view precision = name;
    if (precision == "float16")
      call<cuda::Half, float>(op, request);
    else if (precision == "bfloat16")
      call<cuda::BFloat, float>(op, request);
    else if (precision == "float32")
      call<float, float>(op, request);
    else
      call<double, double>(op, request);
    for (const Matrix& m : request.matrices) {
      if (!m.is_output || !m.data) continue;
      m.memory.download(m.on_device);
      std::fwrite(m.data, m.element, m.rows * m.columns, stdout);
    }
    std::putchar('\n');  // so that an empty reply still shows that the kernels finished
    std::fflush(stdout);
  }
}
