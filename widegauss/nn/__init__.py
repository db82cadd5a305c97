"""Stochastic layers and networks.

Layers: `gaussian` (one tensor of weights), `layers`, `noise` (which draw a layer uses), `heads`.
Fitted maps of the input: `scalers`, `table`.
Networks: `base`, `network`, `wide`, `deep`, `single`, and `body`, which calls a user's module.
Any fixed module, and a threshold on its score: `fixed_model`, `threshold`.
Draws of the real network: `sampling`.
What a prior saw, and that it has not moved since: `provenance`, `seals`.
What a model file holds of each layer: `description`.
Only old pickles import `head` and `conversion`.
"""

from widegauss.nn.deep import DeepNet
from widegauss.nn.gaussian import Gaussian
from widegauss.nn.heads import DeepHead, GaussianHead, Head, LinearHead
from widegauss.nn.layers import GaussianConv2d, GaussianLinear
from widegauss.nn.network import Network, kl
from widegauss.nn.single import SingleNet
from widegauss.nn.table import TableEncoder
from widegauss.nn.threshold import ThresholdRule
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
    "ThresholdRule",
    "WideNet",
    "kl",
]
