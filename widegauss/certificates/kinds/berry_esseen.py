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
from widegauss._migrations import old_files
from widegauss._utils import checks
from widegauss._utils.progress import progress_bar
from widegauss._utils.ranks import Ranks
from widegauss.activations import Activation
from widegauss.certificates.kind import Request
from widegauss.certificates.record import Record, close, require
from widegauss.certificates.sample import Sample, by_class
from widegauss.certificates.stochastic import StochasticKind
from widegauss.data.tensors import UNKNOWN
from widegauss.formulas import linear
from widegauss.losses import ERROR, Loss
from widegauss.nn.base import NotFiniteError
from widegauss.nn.heads import Head
from widegauss.nn.network import Network
from widegauss.nn.sampling.head import noise_underflows, one_vector_each

SHEVTSOVA = 0.56
ROUNDING_ALLOWANCE = 1e-9
_NORMAL_NORM = (8 / math.pi) ** (1 / 6)  # the cube root of E|N(0, 1)|^3
_ROWS, _UNITS = 128, 2048


def third_moments(
    phi: Activation, v: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Upper bounds on E|phi|^3 and E|phi - E phi|^3.

    For g with slope at most L, the Gaussian Poincare inequality gives Var[g^2] <= 4 L^2 v E[g^2],
    so by Cauchy-Schwarz E|g|^3 <= E[g^2] sqrt(4 L^2 v + E[g^2]). It is also at most E[g^2] sup|g|.
    """
    slope, size = phi.slope_bound, phi.size_bound
    spread = 4 * slope**2 * v if slope < math.inf else math.inf
    second = variance + mean.square()
    return (
        second * (spread + second).sqrt().clamp(max=size),
        variance * torch.minimum((spread + variance).sqrt(), size + mean.abs()),
    )


def hidden_tiles(head: Head, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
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


def _margin_sums(head: Head, x: Tensor, y: Tensor) -> Tensor:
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
    x = one_vector_each(net.head.check_input(net.prepare(x))).double()
    unknown, y = y == UNKNOWN, y.clamp(min=0)
    mean, variance, third, size = net.shards.sum(_margin_sums(net.head, x, y))
    if net.head.output.bias is not None:  # a Gaussian term adds no error to the approximation
        bias, std = net.head.output.bias.exact_moments(slice(None))
        std = std.expand_as(bias)
        mean, variance = (
            mean + (bias[y, None] - bias),
            variance + (std[y, None].square() + std.square()),
        )
    if not (mean + variance + third).isfinite().all():
        raise NotFiniteError("the network's moments hold NaN or infinity")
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
    unresolved = net.shards.sum(noise_underflows(net.head.layers[0], x, x.dtype).double()) > 0
    return risks[0].masked_fill(unknown, 1.0), risks[1].masked_fill(unresolved | unknown, 1.0)


def check_applies(net: Network) -> None:
    if net.sampled_body is not None or len(net.head.layers) > 2:
        raise ValueError(
            'method="berry_esseen" needs independent hidden units, but this network has stochastic '
            'layers below them: use "monte_carlo"'
        )
    if net.head.hidden is not None and net.head.activation.kind is None:
        raise ValueError(
            'method="berry_esseen" needs exact moments, but the activation is a callable, whose '
            'moments come from quadrature: use "monte_carlo"'
        )


def measure(net: Network, sample: Sample, ranks: Ranks, progress: bool) -> dict[str, Any]:
    """The means of `example_bounds`."""
    check_applies(net)
    examples, share = sample.examples, ranks.share(len(sample.examples))
    sums = torch.zeros(2, sample.classes + 1, dtype=torch.float64, device="cpu")
    shown = progress and ranks.rank + net.shards.rank == 0
    with progress_bar("certifying", len(share), shown) as report:
        for first, x, y in examples.batches(_ROWS, ranks.rank, ranks.size):
            bounds = example_bounds(net, net.place(x), y.to(net.device))
            sums += torch.stack([by_class(y, sample.classes, each) for each in bounds])
            report(first + len(x) - share.start, "")
    gaussian, upper = torch.stack(ranks.gather(sums)).sum(0)
    return {
        "empirical_risk": float(gaussian.sum()) / len(examples),
        "empirical_upper": min(1.0, float(upper.sum()) / len(examples) + ROUNDING_ALLOWANCE),
        "class_errors": sample.class_errors(gaussian),
        "allowance": ROUNDING_ALLOWANCE,
    }


class BerryEsseen(StochasticKind):
    method = "berry_esseen"

    def spent(self, delta_mc: float) -> float:
        if delta_mc != 0:
            checks.probability("delta_mc", delta_mc)
        return 0.0

    def measure_risk(self, request: Request, sample: Sample, kl: float) -> dict[str, Any]:
        return measure(request.model, sample, request.ranks, request.progress)

    def loss_of(self, cert: Record) -> Loss:
        require(not cert.loss, "Berry-Esseen bounds the error alone")
        return ERROR

    def how(self, cert: Record) -> str:
        return "Berry-Esseen, no sampling"

    def redo_risk(self, cert: Record, net: Network, sample: Sample, progress: bool) -> str:
        found = measure(net, sample, Ranks(), progress)
        # A feature map or a body in float32 rounds differently on another device.
        exact = (
            net.features is None
            and net.body is None
            and not old_files.went_through_float32_exp(cert, net)
        )
        upper = found["empirical_upper"]
        require(
            cert.empirical_upper >= upper - (1e-11 if exact else 1e-6),
            f"empirical_upper was changed: the model gives {upper:.6f}",
        )
        classes = zip(cert.class_errors, found["class_errors"], strict=False)
        require(all(close(*pair, 1e-4) for pair in classes), "the error of a class was changed")
        return "the Berry-Esseen bound on the empirical risk holds"
