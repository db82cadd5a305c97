"""Moments of an activation, of a dense layer, and of a network's output."""

from widegauss.ops.moments.activation import activation_moments
from widegauss.ops.moments.deep import deep_moments
from widegauss.ops.moments.linear import linear_moments
from widegauss.ops.moments.network import network_moments
from widegauss.ops.moments.output import output_moments
from widegauss.ops.moments.windows import conv_moments, pool_moments

__all__ = [
    "activation_moments",
    "conv_moments",
    "deep_moments",
    "linear_moments",
    "network_moments",
    "output_moments",
    "pool_moments",
]
