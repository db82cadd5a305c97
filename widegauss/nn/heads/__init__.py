"""The tops of networks, whose weights training integrates and does not draw. One file for each."""

from widegauss.nn.heads.base import Head, PerLayer, per_layer
from widegauss.nn.heads.deep import DeepHead
from widegauss.nn.heads.linear import LinearHead
from widegauss.nn.heads.wide import GaussianHead

__all__ = ["DeepHead", "GaussianHead", "Head", "LinearHead", "PerLayer", "per_layer"]
