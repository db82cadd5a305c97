"""The reference implementation: the ops with `use_kernels=False`, in plain torch."""

from functools import partial

from widegauss import ops
from widegauss.ops import class_probabilities as classes
from widegauss.ops import kl
from widegauss.ops import kl_inverse as inverse

activation_moments = partial(ops.activation_moments, use_kernels=False)
class_probabilities = partial(classes.class_probabilities, use_kernels=False)
deep_moments = partial(ops.deep_moments, use_kernels=False)
error_probability = partial(ops.error_probability, use_kernels=False)
expected_cross_entropy = partial(ops.expected_cross_entropy, use_kernels=False)
gaussian_kl = partial(ops.gaussian_kl, use_kernels=False)
kl_inverse = partial(inverse.kl_inverse, use_kernels=False)
linear_moments = partial(ops.linear_moments, use_kernels=False)
log_correct_probability = partial(ops.log_correct_probability, use_kernels=False)
network_moments = partial(ops.network_moments, use_kernels=False)
output_moments = partial(ops.output_moments, use_kernels=False)
pool_moments = partial(ops.pool_moments, use_kernels=False)
total_gaussian_kl = partial(kl.total_gaussian_kl, use_kernels=False)
# These two have no kernel.
conv_moments = ops.conv_moments
expected_gaussian_nll = ops.expected_gaussian_nll
