"""Moments through several hidden layers, with the units' correlations kept to first order.

Going up, each layer gets the means e, variances s and slopes g = E[phi'] of its units. Of s, the
part g^2 h is inherited linearly from the layer below, and the rest, r, is new. Going down, G is
the outputs' linear response to a layer's units, and Q sums G diag(r) G^T over the layers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.formulas import deep, linear
from widegauss.ops import arguments
from widegauss.ops.arguments import ArgumentChecker, Operand, batched, rows_of
from widegauss.ops.dense import dense
from widegauss.ops.descent import descend, weighted_gram
from widegauss.ops.moments.layer import LayerMoments, layer_moments, layer_moments_for
from widegauss.ops.moments.network import network_moments

Layers = Sequence[Sequence[Operand | None]]


class Layer(NamedTuple):
    weight_mean: Tensor
    weight_std: Tensor
    bias_mean: Tensor | None
    bias_std: Tensor | None


class Backend(NamedTuple):
    """The costly steps: on the kernels, or in the reference implementation."""

    product: linear.Product
    layer_moments: LayerMoments
    weighted_gram: Callable[[Tensor, Tensor, bool], Tensor]
    descend: Callable[[Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


_KERNELS = Backend(dense, layer_moments, weighted_gram, descend)
_REFERENCE = Backend(linear.dense, layer_moments_for(False), deep.weighted_gram, deep.descend)


def checked_layers(x: Tensor, layers: Layers) -> tuple[Tensor, list[Layer]]:
    """The tensors of `deep_moments`, checked but not expanded."""
    check = ArgumentChecker("x", x)
    wanted = "(weight_mean, weight_std) or (weight_mean, weight_std, bias_mean, bias_std)"
    if not isinstance(layers, Sequence):
        raise TypeError(f"layers is a {type(layers).__name__}, but must be a list of {wanted}")
    if len(layers) == 0:
        raise ValueError(f"layers is empty, but must hold at least one {wanted}")
    checked, below, inputs = [], "x", arguments.units("x", x)
    for index, layer in enumerate(layers):
        name = f"layers[{index}]"
        if not isinstance(layer, Sequence):
            raise TypeError(f"{name} is a {type(layer).__name__}, but must be {wanted}")
        if len(layer) not in (2, 4):
            raise ValueError(f"{name} has {len(layer)} items, but must be {wanted}")
        names = (f"weight_mean of {name}", f"weight_std of {name}")
        mean, std = check.layer(names, layer[0], layer[1], below, inputs)  # type: ignore[arg-type]
        below, inputs = name, mean.shape[0]
        biases = layer[2:] or (None, None)
        bias_mean = check.bias(f"bias_mean of {name}", biases[0], inputs)
        bias_std = check.bias(f"bias_std of {name}", biases[1], inputs)
        checked.append(Layer(mean, std, bias_mean, bias_std))
    return check.tensor("x", x), checked


def _mean_and_noise(
    backend: Backend, mean: Tensor, second: Tensor, layer: Layer
) -> tuple[Tensor, Tensor]:
    """A layer's means, and the variances that its own weights add, from its inputs' moments."""
    mu = backend.product(mean, layer.weight_mean, False)
    noise = linear.weighted_squares(second, layer.weight_std, backend.product)
    return linear.add_bias(mu, noise.expand_as(mu), layer.bias_mean, layer.bias_std)


def _up_and_down(
    backend: Backend, x: Tensor, layers: list[Layer], phi: Activation, diagonal: bool
) -> tuple[Tensor, Tensor]:
    *hidden, output = layers
    mean, second, variance = x, x.square(), None
    slopes, new_variances = [], []
    for layer in hidden:
        mu, noise = _mean_and_noise(backend, mean, second, layer)
        if variance is None:
            mean, variance, slope = backend.layer_moments(mu, noise, phi)
            new_variances.append(variance)
        else:
            inherited = backend.product(variance, layer.weight_mean, True)
            mean, variance, slope = backend.layer_moments(mu, inherited + noise, phi)
            new_variances.append((variance - slope.square() * inherited).clamp(min=0))
        second = torch.addcmul(variance, mean, mean)
        slopes.append(slope)

    M, noise = _mean_and_noise(backend, mean, second, output)
    Q = noise if diagonal else torch.diag_embed(noise)
    response = output.weight_mean
    for index in range(len(hidden) - 1, 0, -1):
        part, response = backend.descend(
            new_variances[index], slopes[index], response, hidden[index].weight_mean, diagonal
        )
        Q = Q + part
    if hidden:
        Q = Q + backend.weighted_gram(new_variances[0], response, diagonal)
    return M, Q.contiguous()


def deep_moments(
    x: Tensor,
    layers: Layers,
    activation: ActivationLike = "relu",
    covariance: str = "full",
    *,
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the output of a dense network of Gaussian weights.

    With one hidden layer this is `network_moments`, and exact. With more it keeps the units'
    correlations to first order, in memory of rows x q x width. That is close for wide layers, and
    too small for narrow, deep networks.

    Args:
        x: the inputs, [..., p].
        layers: for each layer, `(weight_mean, weight_std)` or `(weight_mean, weight_std, bias_mean,
            bias_std)`. A `weight_mean` is [outputs, inputs], and the last has q outputs.
        activation: follows every layer but the last.
        covariance: "full" or "diagonal".
        use_kernels: False runs the reference implementation.

    Returns:
        M [..., q], and Q [..., q, q] or its diagonal [..., q].
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    x, checked = checked_layers(x, layers)
    if not use_kernels:
        with no_autocast(x):
            return batched(x, *_up_and_down(_REFERENCE, rows_of(x), checked, phi, diagonal))
    if len(checked) != 2:
        return batched(x, *_up_and_down(_KERNELS, rows_of(x), checked, phi, diagonal))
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
