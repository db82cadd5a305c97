"""Stochastic layers and networks."""

from typing import TYPE_CHECKING

from widegauss._utils.lazy import lazy_names
from widegauss.nn.deep import DeepNet
from widegauss.nn.gaussian import Gaussian
from widegauss.nn.heads import DeepHead, GaussianHead, Head, LinearHead
from widegauss.nn.layers import GaussianConv2d, GaussianLinear
from widegauss.nn.network import Network, kl
from widegauss.nn.single import SingleNet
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
    "stochastic",
]


if TYPE_CHECKING:
    from widegauss.apps.conversion.stochastic import stochastic
    from widegauss.apps.tables.encoder import TableEncoder
else:
    __getattr__, __dir__ = lazy_names(
        __name__, {"apps.conversion": "stochastic", "apps.tables.encoder": "TableEncoder"}
    )
