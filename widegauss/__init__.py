"""Train wide stochastic networks on fused kernels, and certify how well they generalise.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

import lazy_loader

# This registers all the ops, which `torch.export.load` needs before any is called.
from widegauss.ops.kl_inverse import kl_inverse  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
