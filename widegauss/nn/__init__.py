"""Stochastic layers and networks."""

from widegauss.nn.deep import DeepNet, stochastic
from widegauss.nn.gaussian import Gaussian
from widegauss.nn.head import GaussianHead
from widegauss.nn.layers import GaussianConv2d, GaussianLinear
from widegauss.nn.network import Network, kl
from widegauss.nn.wide import WideNet

__all__ = [
    "DeepNet",
    "Gaussian",
    "GaussianConv2d",
    "GaussianHead",
    "GaussianLinear",
    "Network",
    "WideNet",
    "kl",
    "stochastic",
]
