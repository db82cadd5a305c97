"""Train wide stochastic networks on fused kernels, and certify how well they generalise.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

import lazy_loader

from widegauss import ops  # noqa: F401  # so that `torch.export.load` finds them registered

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
