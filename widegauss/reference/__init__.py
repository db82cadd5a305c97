"""The reference implementation of each kernel, in plain torch.

It is the fallback, the check on the kernels, and the source of their second derivatives. The
modules here take checked tensors. The public names are the ops with `use_kernels=False`.
"""

from typing import TYPE_CHECKING

from widegauss._utils.lazy import lazy_names
from widegauss.reference.sampling import conditional_moments, standard_normal

__all__ = [
    "activation_moments",
    "conditional_moments",
    "conv_moments",
    "deep_moments",
    "error_probability",
    "expected_cross_entropy",
    "expected_gaussian_nll",
    "gaussian_kl",
    "kl_inverse",
    "linear_moments",
    "log_correct_probability",
    "network_moments",
    "output_moments",
    "pool_moments",
    "standard_normal",
    "total_gaussian_kl",
]

if TYPE_CHECKING:
    from widegauss.ops.plain import (
        activation_moments,
        conv_moments,
        deep_moments,
        error_probability,
        expected_cross_entropy,
        expected_gaussian_nll,
        gaussian_kl,
        kl_inverse,
        linear_moments,
        log_correct_probability,
        network_moments,
        output_moments,
        pool_moments,
        total_gaussian_kl,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__, {"ops.plain": " ".join(__all__)})
