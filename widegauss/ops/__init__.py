"""The differentiable ops, on the compiled kernels."""

import torch

from widegauss import native
from widegauss.ops import kl_inverse, sampling  # noqa: F401  # importing registers their ops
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


def _self_test(device: torch.device) -> list[str]:
    from widegauss.ops import selftest  # only a GPU's first use needs it

    return selftest.faults(device)


native.set_trial(_self_test)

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
