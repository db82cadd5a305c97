"""The forms that noise can have, the terms of Q that they give, and Laplace posteriors."""

from widegauss.propagation.noise.forms import Factor, Kronecker

__all__ = ["Factor", "Kronecker"]
