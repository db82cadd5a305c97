// Calls the kernels for emulator.py, which stands where the bindings do. A request is a line
//   op precision wanted_blocks grid_limit reversed parameter count integers... count
// and then, for each matrix, a line
//   element_bytes rows columns row_stride column_stride offset is_input is_output
// and an input's elements in row order. The reply is the outputs' bytes.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string_view>
#include <vector>

#include "cuda/kernels.h"
#include "cuda/platform.h"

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
};

struct Matrix {
  const Index element = read_integer(), rows = read_integer(), columns = read_integer();
  const Index row_stride = read_integer(), column_stride = read_integer();
  const Index offset = read_integer(), is_input = read_integer(), is_output = read_integer();
  const Memory memory{element * (rows * columns == 0 ? 0 : offset + at(rows - 1, columns - 1) + 1)};
  char* const data = element == 0 ? nullptr : memory.data + offset * element;

  Matrix() {
    std::getchar();
    for (Index i = 0; is_input && i < rows * columns; ++i) {
      char* place = data + element * at(i / columns, i % columns);
      if (std::fread(place, element, 1, stdin) != 1) std::abort();
    }
  }
  Index at(Index row, Index column) const { return row * row_stride + column * column_stride; }
};

struct Request final : cuda::Queue {
  double parameter;
  std::vector<Index> integers;
  std::deque<Matrix> matrices;
  mutable std::deque<Memory> temporary;

  Request() {
    wanted_blocks = read_integer(), grid_limit = read_integer();
    shim::set_reversed(read_integer());
    if (std::scanf("%lf", &parameter) != 1) std::abort();
    for (Index count = read_integer(); count > 0; --count) integers.push_back(read_integer());
    for (Index count = read_integer(); count > 0; --count) matrices.emplace_back();
  }
  void* scratch(Index bytes) const override { return temporary.emplace_back(bytes).data; }

  template <class T>
  T* pointer(int i) const {
    return reinterpret_cast<T*>(matrices[i].data);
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
    const Activation activation{integers[0], parameter};
    return {view<S>(i), view<S>(i + 1), matrices[i].rows, matrices[i].columns, activation};
  }
  template <class T>
  Classification<T> classification(int i) const {
    return {pointer<T>(i),         pointer<T>(i + 1),   pointer<Index>(i + 2),
            matrices[i].rows,      matrices[i].columns, pointer<Index>(i + 3),
            pointer<Index>(i + 4), integers[0],         integers[1] != 0};
  }
  template <class T>
  IndependentLogits<T> independent() const {
    return {pointer<T>(0), pointer<T>(1), matrices[0].rows, matrices[0].columns, integers[0] != 0};
  }
  // M, Q, D and the normals. The integers start with the rank and the pairs.
  template <class T>
  CorrelatedLogits<T> correlated() const {
    return {pointer<T>(0),    pointer<T>(1),       pointer<T>(2),
            matrices[0].rows, matrices[0].columns, integers[0],
            view<T>(3),       integers[1],         matrices[3].rows - integers[0]};
  }
  template <template <class> class Three, class T>
  Three<T> three(int i) const {
    return {pointer<T>(i), pointer<T>(i + 1), pointer<T>(i + 2)};
  }
  // The integers are the input's four sizes, and then five for each axis.
  template <class T>
  Pooling<T> pooling() const {
    Pooling<T> in{pointer<T>(0), pointer<T>(1),           integers[0], {},
                  pointer<T>(2), int(matrices[2].columns)};
    for (int axis = 0; axis < 3; ++axis) {
      const Index* n = &integers[4 + 5 * axis];
      in.axes[axis] = {integers[1 + axis], n[0], n[1], n[2], n[3], n[4]};
    }
    return in;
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
  // The variances, the slopes, and G with its first two dimensions as one.
  template <class T>
  Responses<T> responses() const {
    const Index q = integers[0], stride = matrices[2].row_stride;
    const bool shared = integers[1];
    return {view<T>(0),
            view<T>(1),
            pointer<T>(2),
            shared ? 0 : q * stride,
            stride,
            matrices[0].rows,
            q,
            matrices[0].columns,
            shared,
            integers[2] != 0};
  }
  // After the KL's weight come four inputs for each parameter, the first being its rate, and then
  // three outputs for each. Its role and its step are integers.
  template <class T>
  std::vector<AdamTensor<T>> parameters() const {
    std::vector<AdamTensor<T>> tensors;
    for (int i = 0, count = integers.size() / 2; i < count; ++i) {
      const int in = 1 + 4 * i, out = 1 + 4 * count + 3 * i;
      tensors.push_back(
          {pointer<T>(out), pointer<T>(out + 1), pointer<T>(out + 2), pointer<T>(in + 1),
           pointer<T>(in + 2), pointer<T>(in + 3), matrices[out].rows * matrices[out].columns,
           AdamRates<T>::at(*pointer<double>(in), integers[count + i]), KlRole(integers[i])});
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
  const Index* n = r.integers.data();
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
  } else if (op == "weighted_gram") {
    kernels.weighted_gram(r.responses<T>(), r.pointer<T>(3), r.pointer<T>(4));
  } else if (op == "weighted_gram_backward") {
    kernels.weighted_gram_backward(r.responses<T>(), r.pointer<T>(3), r.pointer<T>(4),
                                   {r.pointer<T>(5), r.pointer<T>(6), r.pointer<T>(7)});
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
  } else if (op == "independent_cross_entropy") {
    kernels.independent_cross_entropy(r.independent<T>(), {r.pointer<Index>(2), n[1]},
                                      r.pointer<T>(3), r.pair<T>(4));
  } else if (op == "independent_probabilities") {
    kernels.independent_probabilities(r.independent<T>(), n[1], r.pointer<T>(2));
  } else if (op == "independent_probabilities_backward") {
    kernels.independent_probabilities_backward(r.independent<T>(), n[1], r.pointer<T>(2),
                                               r.pointer<T>(3), r.pair<T>(4));
  } else if (op == "correlated_cross_entropy") {
    kernels.correlated_cross_entropy(r.correlated<T>(), {r.pointer<Index>(4), n[2]},
                                     {r.pointer<T>(5), r.pointer<T>(6), nullptr}, r.pointer<T>(7),
                                     r.three<CorrelatedGradient, T>(8));
  } else if (op == "correlated_softmax") {
    kernels.correlated_softmax(r.correlated<T>(), r.three<Tilts, T>(4),
                               r.three<SoftmaxAverages, T>(7));
  } else if (op == "correlated_softmax_backward") {
    kernels.correlated_softmax_backward(r.correlated<T>(), r.pointer<T>(4),
                                        r.three<CorrelatedGradient, T>(5));
  } else if (op == "max_pool_moments") {
    kernels.max_pool_moments(r.pooling<T>(), r.pair<T>(3));
  } else if (op == "max_pool_moments_backward") {
    kernels.max_pool_moments_backward(r.pooling<T>(), r.pointer<T>(3), r.pointer<T>(4),
                                      r.pair<T>(5));
  } else if (op == "total_gaussian_kl") {
    kernels.total_gaussian_kl(r.gaussians<T>(0, n[0]).data(), n[0], r.pointer<T>(6 * n[0]));
  } else if (op == "total_gaussian_kl_backward") {
    kernels.total_gaussian_kl_backward(r.gaussians<T>(1, n[0]).data(), n[0], r.pointer<T>(0));
  } else if (op == "adam") {
    const auto tensors = r.parameters<T>();
    kernels.adam(tensors.data(), tensors.size(), r.pointer<T>(0),
                 r.pointer<T>(r.matrices.size() - 1));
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
      std::fwrite(m.data, m.element, m.rows * m.columns, stdout);
    }
    std::putchar('\n');  // so that an empty reply still shows that the kernels finished
    std::fflush(stdout);
  }
}
