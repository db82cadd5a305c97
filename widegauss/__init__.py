"""Train wide stochastic networks on fused kernels, and certify how well they generalise.

Importing it loads the ops. Every other name is imported on first use.
"""

from typing import TYPE_CHECKING

from widegauss import reference
from widegauss._compat.paths import forward_old_paths
from widegauss._utils.lazy import lazy_names
from widegauss.activations import ACTIVATIONS, Activation, LeakyReLU
from widegauss.native import BuildError, FallbackWarning, backend_info
from widegauss.ops import (
    activation_moments,
    conv_moments,
    deep_moments,
    error_probability,
    expected_cross_entropy,
    expected_gaussian_nll,
    gaussian_kl,
    linear_moments,
    log_correct_probability,
    network_moments,
    output_moments,
    pool_moments,
)
from widegauss.ops.class_probabilities import class_probabilities
from widegauss.ops.kl_inverse import kl_inverse
from widegauss.version import __version__

if TYPE_CHECKING:
    from widegauss import diagnostics, distributed, features, nn, propagation
    from widegauss.apps.conversion.stochastic import stochastic
    from widegauss.apps.export import export
    from widegauss.apps.saving import load, save
    from widegauss.certificates import Certificate, RedrawWarning, Single, VerificationError
    from widegauss.certificates.certify import certify, certify_held_out, certify_single, evaluate
    from widegauss.certificates.verify import verify
    from widegauss.nn import WideNet, kl
    from widegauss.propagation.propagate import propagate
    from widegauss.training import Jitter, TrainingWarning, fit, learn_prior
    from widegauss.training.objectives import Objective, surrogate_loss
    from widegauss.workflows import Certified, learn_and_certify, search_priors
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "apps.conversion": "stochastic",
            "apps.export": "export",
            "apps.saving": "load save",
            "certificates": (
                "Certificate RedrawWarning Single VerificationError certify certify_held_out "
                "certify_single evaluate verify"
            ),
            "nn": "WideNet kl",
            "propagation": "propagate",
            "training": "Jitter TrainingWarning fit learn_prior",
            "training.objectives": "Objective surrogate_loss",
            "workflows": "Certified learn_and_certify search_priors",
        },
    )

forward_old_paths()

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "BuildError",
    "Certificate",
    "Certified",
    "FallbackWarning",
    "Jitter",
    "LeakyReLU",
    "Objective",
    "RedrawWarning",
    "Single",
    "TrainingWarning",
    "VerificationError",
    "WideNet",
    "__version__",
    "activation_moments",
    "backend_info",
    "certify",
    "certify_held_out",
    "certify_single",
    "class_probabilities",
    "conv_moments",
    "deep_moments",
    "diagnostics",
    "distributed",
    "error_probability",
    "evaluate",
    "expected_cross_entropy",
    "expected_gaussian_nll",
    "export",
    "features",
    "fit",
    "gaussian_kl",
    "kl",
    "kl_inverse",
    "learn_and_certify",
    "learn_prior",
    "linear_moments",
    "load",
    "log_correct_probability",
    "network_moments",
    "nn",
    "output_moments",
    "pool_moments",
    "propagate",
    "propagation",
    "reference",
    "save",
    "search_priors",
    "stochastic",
    "surrogate_loss",
    "verify",
]
