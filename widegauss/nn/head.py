"""Where pickles of the first release look for their head."""

from widegauss.nn.heads import GaussianHead

__all__ = ["GaussianHead"]
