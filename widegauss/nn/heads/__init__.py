"""The last layers of a network, whose weights training integrates over and does not draw.

A head has dense Gaussian layers, with one activation between them.
"""

from widegauss.nn.heads.base import Head
from widegauss.nn.heads.deep import DeepHead
from widegauss.nn.heads.linear import LinearHead
from widegauss.nn.heads.wide import GaussianHead

__all__ = ["DeepHead", "GaussianHead", "Head", "LinearHead"]
