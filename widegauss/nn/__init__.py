"""Stochastic layers and networks."""

from widegauss.nn.deep import DeepNet
from widegauss.nn.gaussian import Gaussian
from widegauss.nn.heads import DeepHead, GaussianHead, Head, LinearHead
from widegauss.nn.layers import GaussianConv2d, GaussianLinear
from widegauss.nn.network import Network, kl
from widegauss.nn.single import SingleNet
from widegauss.nn.table import TableEncoder
from widegauss.nn.wide import WideNet

__all__ = [
    "DeepHead",
    "DeepNet",
    "Gaussian",
    "GaussianConv2d",
    "GaussianHead",
    "GaussianLinear",
    "Head",
    "LinearHead",
    "Network",
    "SingleNet",
    "TableEncoder",
    "WideNet",
    "kl",
]
