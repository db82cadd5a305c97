"""The differentiable ops, on the compiled kernels."""

from widegauss import native
from widegauss.ops import selftest
from widegauss.ops.kl import gaussian_kl
from widegauss.ops.losses import expected_cross_entropy, expected_gaussian_nll
from widegauss.ops.moments import (
    activation_moments,
    conv_moments,
    deep_moments,
    linear_moments,
    network_moments,
    output_moments,
    pool_moments,
)
from widegauss.ops.probability import error_probability, log_correct_probability

native.set_trial(selftest.faults)

__all__ = [
    "activation_moments",
    "conv_moments",
    "deep_moments",
    "error_probability",
    "expected_cross_entropy",
    "expected_gaussian_nll",
    "gaussian_kl",
    "linear_moments",
    "log_correct_probability",
    "network_moments",
    "output_moments",
    "pool_moments",
]
