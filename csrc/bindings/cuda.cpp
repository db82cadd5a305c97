// Registers the CUDA kernels as torch.ops.widegauss_cuda.
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "bindings/ops.h"
#include "cuda/kernels.h"

namespace wg::bindings {
namespace {

// Makes the tensor's GPU current, and queues on torch's current stream there.
class Cuda final : cuda::Queue {
  c10::DeviceGuard guard_;
  mutable Tensors scratch_;

  static c10::Device gpu(const Tensor& lead) {
    TORCH_CHECK_VALUE(lead.is_cuda(), "the first tensor is on ", lead.device(),
                      ", but must be on a CUDA device");
    return lead.device();
  }

  // Torch reuses freed memory in stream order, and inside a graph's own pool under capture, so
  // the scratch may be released while the kernels still wait to run.
  void* scratch(Index bytes) const override {
    const auto options = at::TensorOptions(guard_.current_device()).dtype(at::kByte);
    return scratch_.emplace_back(at::empty({bytes}, options)).mutable_data_ptr();
  }

 public:
  static constexpr auto kKey = c10::DispatchKey::CUDA;

  explicit Cuda(const Tensor& lead) : guard_(gpu(lead)) {
    stream = c10::cuda::getCurrentCUDAStream(lead.device().index()).stream();
  }
  template <class T>
  cuda::Kernels<T> kernels() const {
    return {*this};
  }
  template <class F>
  static void with_storage(const Tensor& mean, F f) {
    if (mean.scalar_type() == at::kHalf) return f(cuda::Half{}, float{});
    if (mean.scalar_type() == at::kBFloat16) return f(cuda::BFloat{}, float{});
    with_real(mean, [&](auto real) { f(real, real); });
  }
  // Reading the labels would wait for the GPU. The kernel gives NaN for a bad one.
  static void check_labels(const Tensor&, Index) {}
};

TORCH_LIBRARY(widegauss_cuda, library) { add_shared_ops<Cuda>(library); }

}  // namespace
}  // namespace wg::bindings
