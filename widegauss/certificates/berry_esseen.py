"""The empirical risk with no sampling, from the Berry-Esseen theorem for each margin.

A margin is a sum over units of independent terms w * phi, with w ~ N(a, b^2). By Minkowski,

    || w phi - E[w phi] ||_3  <=  b ||N(0, 1)||_3 ||phi||_3  +  |a| ||phi - E phi||_3.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from widegauss import ops
from widegauss._utils.progress import progress_bar
from widegauss._utils.ranks import Ranks
from widegauss.activations import Activation
from widegauss.data.examples import Examples
from widegauss.nn.head import GaussianHead
from widegauss.nn.network import Network
from widegauss.reference import linear

SHEVTSOVA = 0.56
ROUNDING_ALLOWANCE = 1e-9
_NORMAL_NORM = (8 / math.pi) ** (1 / 6)  # the cube root of E|N(0, 1)|^3
_ROWS, _UNITS = 128, 2048
# Bounds on the slope and on the size. leaky_relu's slope is also at most its parameter's size.
_LIMITS = {
    "relu": (1.0, math.inf),
    "leaky_relu": (1.0, math.inf),
    "abs": (1.0, math.inf),
    "sin": (1.0, 1.0),
    "sign": (math.inf, 1.0),
    "erf": (1.129, 1.0),
    "gelu": (1.129, math.inf),
}


def third_moments(
    phi: Activation, v: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Upper bounds on E|phi|^3 and E|phi - E phi|^3.

    For g with slope at most L, the Gaussian Poincare inequality gives Var[g^2] <= 4 L^2 v E[g^2],
    so by Cauchy-Schwarz E|g|^3 <= E[g^2] sqrt(4 L^2 v + E[g^2]). It is also at most E[g^2] sup|g|.
    """
    slope, size = _LIMITS[phi.name]
    spread = 4 * max(slope, abs(phi.parameter)) ** 2 * v if slope < math.inf else math.inf
    second = variance + mean.square()
    return (
        second * (spread + second).sqrt().clamp(max=size),
        variance * torch.minimum((spread + variance).sqrt(), size + mean.abs()),
    )


def hidden_tiles(head: GaussianHead, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """mu and v [rows, units], and the output weights' mean and std [q, units], tile by tile."""
    assert head.hidden is not None
    for first in range(0, len(head.units), _UNITS):
        units = slice(first, first + _UNITS)
        below = [
            t
            for tensor in (head.hidden.weight, head.hidden.bias)
            if tensor is not None
            for t in tensor.exact_moments(units)
        ]
        mu, v = linear.preactivations(x, *below)
        mean, std = head.output.weight.exact_moments((slice(None), units))
        yield mu, v.expand_as(mu), mean, std.expand_as(mean)


def _margin_sums(head: GaussianHead, x: Tensor, y: Tensor) -> Tensor:
    """[4, rows, q]: each margin's mean, variance, summed third moments, and size of its terms."""
    sums = x.new_zeros(4, len(x), head.output.out_features)
    if head.hidden is None:  # exactly Gaussian
        weight, std = head.output.weight.exact_moments(slice(None))
        mean, variance = linear.preactivations(x, weight, std.expand_as(weight))
        own = y[:, None]
        sums[0], sums[1] = mean.gather(1, own) - mean, variance.gather(1, own) + variance
        sums[3] = (x.abs() @ weight.abs().T).amax(1, keepdim=True)
        return sums
    groups = [(label, (y == label).nonzero()[:, 0]) for label in y.unique().tolist()]
    for mu, v, weight, std in hidden_tiles(head, x):
        mean, variance = ops.activation_moments(mu, v, activation=head.activation, central=True)
        raw, central = (t ** (1 / 3) for t in third_moments(head.activation, v, mean, variance))
        for label, rows in groups:
            a, b = weight[label] - weight, torch.hypot(std[label], std)
            m, s, r, c = mean[rows], variance[rows], raw[rows] * _NORMAL_NORM, central[rows]
            third: Any = sum(
                math.comb(3, k) * (r**k * c ** (3 - k)) @ (b**k * a.abs() ** (3 - k)).T
                for k in range(4)
            )
            size = (m.abs() + mu[rows].abs() + v[rows].sqrt() + 1) @ a.abs().T
            sums[:, rows] += torch.stack(
                [m @ a.T, (s + m * m) @ b.square().T + s @ a.square().T, third, size]
            )
    return sums


def example_bounds(net: Network, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the summed risks of its Gaussian margins, and a bound on its real risk."""
    x = net.head.check_input(net.prepare(x)).double()
    mean, variance, third, size = net.shards.sum(_margin_sums(net.head, x, y))
    if net.head.output.bias is not None:  # a Gaussian term adds no error to the approximation
        bias, std = net.head.output.bias.exact_moments(slice(None))
        std = std.expand_as(bias)
        mean, variance = (
            mean + (bias[y, None] - bias),
            variance + (std[y, None].square() + std.square()),
        )
    if not (mean + variance + third).isfinite().all():
        raise FloatingPointError("the network's moments hold NaN or infinity")
    mean = mean - 1e-11 * size  # the moments are good to 1e-12
    gaussian = torch.where(
        variance > 0, torch.special.ndtr(-mean / variance.sqrt()), (mean <= 0).double()
    )
    correction = torch.where(variance > 0, SHEVTSOVA * third / variance**1.5, 0.0).nan_to_num(1.0)
    risks = (
        torch.stack([gaussian, gaussian + correction])
        .scatter(2, y.expand(2, -1)[..., None], 0.0)
        .sum(2)
        .clamp(max=1)
    )
    unresolved = net.shards.sum(net.head.noise_underflows(x, x.dtype).double()) > 0
    return risks[0], risks[1].masked_fill(unresolved, 1.0)


def mean_bounds(
    net: Network, examples: Examples, ranks: Ranks, progress: bool = False
) -> tuple[float, float]:
    """The means of `example_bounds`."""
    if net.sampled_body is not None:
        raise ValueError(
            'method="berry_esseen" needs independent hidden units, but this network has stochastic '
            'layers below them: use "monte_carlo"'
        )
    sums = torch.zeros(2, dtype=torch.float64, device=net.device)
    share = ranks.share(len(examples))
    with progress_bar(
        "certifying", len(share), progress and ranks.rank + net.shards.rank == 0
    ) as report:
        for first, x, y in examples.batches(_ROWS, ranks.rank, ranks.size):
            sums += torch.stack(example_bounds(net, net.place(x), y.to(net.device))).sum(1)
            report(first + len(x) - share.start, "")
    gaussian, upper = (ranks.sum(sums) / len(examples)).tolist()
    return gaussian, upper
