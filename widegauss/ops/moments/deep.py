"""The output's moments for a network with any number of hidden layers."""

from torch import Tensor

from widegauss.activations import ActivationLike, resolve
from widegauss.ops.dense import dense
from widegauss.ops.descent import descend, weighted_gram
from widegauss.ops.moments.layer import layer_moments
from widegauss.ops.moments.network import network_moments
from widegauss.reference import arguments, deep

_STEPS = deep.Steps(dense, layer_moments, weighted_gram, descend)


def deep_moments(
    x: Tensor, layers: deep.Layers, activation: ActivationLike = "relu", covariance: str = "full"
) -> tuple[Tensor, Tensor]:
    """The mean M [..., q] and covariance Q [..., q, q] of a dense network of Gaussian weights.

    `x` is [..., p]. Each layer is `(weight_mean, weight_std)` or `(weight_mean, weight_std,
    bias_mean, bias_std)`, and the activation follows all but the last. `covariance="diagonal"`
    gives Q as [..., q].

    With one hidden layer this is `network_moments`, and exact. With more it keeps the units'
    correlations to first order, in memory of rows x q x width. That is close for wide layers, and
    too small for narrow, deep networks.
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    x, checked = deep.checked_layers(x, layers)
    if len(checked) != 2:
        return deep.propagate(_STEPS, x, checked, phi, diagonal)
    hidden, output = checked
    return network_moments(
        x,
        hidden.weight_mean,
        hidden.weight_std,
        output.weight_mean,
        output.weight_std,
        activation=phi,
        bias_mean0=hidden.bias_mean,
        bias_std0=hidden.bias_std,
        bias_mean1=output.bias_mean,
        bias_std1=output.bias_std,
        covariance=covariance,
    )
