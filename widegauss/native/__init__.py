"""Compiling, caching and loading the kernels."""

from widegauss.native.build import BuildError
from widegauss.native.loader import FallbackWarning, backend_info, kernels
from widegauss.native.trial import set_trial

__all__ = ["BuildError", "FallbackWarning", "backend_info", "kernels", "set_trial"]
