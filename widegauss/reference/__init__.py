"""Each op in plain torch: the fallback, the check on the kernels, and their second derivatives."""

from widegauss.reference.activations import activation_moments
from widegauss.reference.deep import deep_moments
from widegauss.reference.kl import gaussian_kl, total_gaussian_kl
from widegauss.reference.kl_inverse import kl_inverse
from widegauss.reference.losses import expected_cross_entropy, expected_gaussian_nll
from widegauss.reference.moments import linear_moments, network_moments, output_moments
from widegauss.reference.probability import error_probability, log_correct_probability
from widegauss.reference.sampling import conditional_moments, standard_normal
from widegauss.reference.windows import conv_moments, pool_moments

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
