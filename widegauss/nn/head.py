"""The module that pickles of format 1 name for a head. Only unpickling imports this."""

from widegauss.nn.heads import GaussianHead

__all__ = ["GaussianHead"]
