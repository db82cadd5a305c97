"""Moments through several hidden layers, with the units' correlations kept to first order.

Going up, each layer gets the means e, variances s and slopes g = E[phi'] of its units. Of s, the
part g^2 h is inherited linearly from the layer below, and the rest, r, is new. Going down, G is
the outputs' linear response to a layer's units, and Q sums G diag(r) G^T over the layers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.reference import arguments, linear
from widegauss.reference.activations import LayerMoments, layer_moments
from widegauss.reference.arguments import Lead, Operand

Layers = Sequence[Sequence[Operand | None]]


class Layer(NamedTuple):
    weight_mean: Tensor
    weight_std: Tensor
    bias_mean: Tensor | None
    bias_std: Tensor | None


class Steps(NamedTuple):
    """The costly steps, which the op takes on its kernels and the twin in plain torch."""

    product: linear.Product
    layer_moments: LayerMoments
    weighted_gram: Callable[[Tensor, Tensor, bool], Tensor]
    descend: Callable[[Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


def checked_layers(x: Tensor, layers: Layers) -> tuple[Tensor, list[Layer]]:
    """The tensors of `deep_moments`, checked but not expanded."""
    lead = Lead("x", x)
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
        mean, std = lead.layer(names, layer[0], layer[1], below, inputs)  # type: ignore[arg-type]
        below, inputs = name, mean.shape[0]
        biases = layer[2:] or (None, None)
        bias_mean = lead.bias(f"bias_mean of {name}", biases[0], inputs)
        bias_std = lead.bias(f"bias_std of {name}", biases[1], inputs)
        checked.append(Layer(mean, std, bias_mean, bias_std))
    return lead.take("x", x), checked


def weighted_gram(variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    """G diag(r) G^T, or its diagonal, for r [rows, units] and G [rows, q, units] or [q, units]."""
    weighted = response * variance[:, None]
    if diagonal:
        return (weighted * response).sum(-1)
    product = weighted @ response.mT
    return (product + product.mT) / 2


def descend(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    """One layer's part of Q, and the G of the layer below."""
    return weighted_gram(variance, response, diagonal), (response * slope[:, None]) @ weight


def _mean_and_noise(
    steps: Steps, mean: Tensor, second: Tensor, layer: Layer
) -> tuple[Tensor, Tensor]:
    """A layer's means, and the variances that its own weights add, from its inputs' moments."""
    mu = steps.product(mean, layer.weight_mean, False)
    noise = linear.weighted_squares(second, layer.weight_std, steps.product)
    return linear.add_bias(mu, noise.expand_as(mu), layer.bias_mean, layer.bias_std)


def _propagate_rows(
    steps: Steps, x: Tensor, layers: list[Layer], phi: Activation, diagonal: bool
) -> tuple[Tensor, Tensor]:
    *hidden, output = layers
    mean, second, variance = x, x.square(), None
    slopes, new_variances = [], []
    for layer in hidden:
        mu, noise = _mean_and_noise(steps, mean, second, layer)
        if variance is None:
            mean, variance, slope = steps.layer_moments(mu, noise, phi)
            new_variances.append(variance)
        else:
            inherited = steps.product(variance, layer.weight_mean, True)
            mean, variance, slope = steps.layer_moments(mu, inherited + noise, phi)
            new_variances.append((variance - slope.square() * inherited).clamp(min=0))
        second = torch.addcmul(variance, mean, mean)
        slopes.append(slope)

    M, noise = _mean_and_noise(steps, mean, second, output)
    Q = noise if diagonal else torch.diag_embed(noise)
    response = output.weight_mean
    for index in range(len(hidden) - 1, 0, -1):
        part, response = steps.descend(
            new_variances[index], slopes[index], response, hidden[index].weight_mean, diagonal
        )
        Q = Q + part
    if hidden:
        Q = Q + steps.weighted_gram(new_variances[0], response, diagonal)
    return M, Q.contiguous()


def propagate(
    steps: Steps, x: Tensor, layers: list[Layer], phi: Activation, diagonal: bool
) -> tuple[Tensor, Tensor]:
    """`deep_moments` of checked arguments."""
    with arguments.no_autocast(x):
        M, Q = _propagate_rows(steps, arguments.rows_of(x), layers, phi, diagonal)
    return M.reshape(*x.shape[:-1], *M.shape[1:]), Q.reshape(*x.shape[:-1], *Q.shape[1:])


def deep_moments(
    x: Tensor, layers: Layers, activation: ActivationLike = "relu", covariance: str = "full"
) -> tuple[Tensor, Tensor]:
    """The twin of `widegauss.deep_moments`."""
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    steps = Steps(linear.plain_product, layer_moments, weighted_gram, descend)
    return propagate(steps, *checked_layers(x, layers), phi, diagonal)
