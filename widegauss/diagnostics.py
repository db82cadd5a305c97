"""How Gaussian a network's output is, and how far training moved it. None of this certifies."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from widegauss import ops
from widegauss._utils import checks
from widegauss.certificates.kinds.berry_esseen import hidden_tiles, third_moments
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network
from widegauss.reference.arguments import Seed


@dataclass(frozen=True)
class CentralLimit:
    """For each row, bounds on |P(F in C) - P(Z in C)| over convex C, where Z ~ N(M, Q)."""

    B: Tensor  # the paper's upper bound on B(m, s)
    paper: Tensor  # 4 q^(1/4) B / sqrt(n); we could trace no proof of the 4
    proven: Tensor  # with Raic's constant, 42 q^(1/4) + 16


@dataclass(frozen=True)
class Movement:
    squared_distance: float  # of the means and deviations from the prior's, in prior deviations
    twice_kl: float  # never less


def _with_independent_units(net: Network) -> None:
    if len(net.head.layers) != 2 or net.sampled_body is not None or net.shards.size > 1:
        raise ValueError(
            "this diagnostic needs one hidden layer, in one process, with no stochastic layer "
            "below it"
        )


@torch.no_grad()
def central_limit_bound(net: Network, x: Any) -> CentralLimit:
    """B = sqrt(q) H / Theta^(3/2), with E|phi|^3 in H replaced by an upper bound."""
    _with_independent_units(net)
    inputs = net.head.check_input(net.prepare(net.place(x))).double()
    n, q = len(net.head.units), net.out_features
    H, theta = inputs.new_zeros(2, len(inputs))
    for mu, v, weight, std in hidden_tiles(net.head, inputs):
        mean, variance = ops.activation_moments(mu, v, activation=net.head.activation, central=True)
        m, s = weight.abs() * math.sqrt(n), std * math.sqrt(n)
        H += (
            third_moments(net.head.activation, v, mean, variance)[0]
            @ (2 * s**3 + 8 * m**3).sum(0)
            / n
        )
        theta += (variance + mean.square()) @ s.square().amin(0) / n
    B = torch.where(theta > 0, math.sqrt(q) * H / theta**1.5, math.inf)
    return CentralLimit(B, 4 * q**0.25 * B / math.sqrt(n), (42 * q**0.25 + 16) * B / math.sqrt(n))


@torch.no_grad()
def gaussian_distance(net: Network, x: Any, *, draws: int = 10_000, seed: Seed = None) -> Tensor:
    """For each row, the largest Kolmogorov distance of an output, or a difference of two, from
    its Gaussian.

    These are half-spaces, so up to sampling noise (about 1.2 / sqrt(draws)) it is a lower bound on
    what `central_limit_bound` bounds from above.
    """
    _with_independent_units(net)
    checks.size("draws", draws, "draws")
    x = net.place(x)
    M, Q = (t.double() for t in net(x))
    outputs = net.sample(x, draws=draws, seed=seed).double()
    axes = torch.eye(net.out_features, dtype=torch.float64, device=net.device)
    first, second = torch.triu_indices(len(axes), len(axes), 1, device=net.device)
    steps = (torch.arange(draws, dtype=torch.float64, device=net.device) + 0.5) / draws
    distance = M.new_zeros(len(M))
    for direction in torch.cat([axes, axes[first] - axes[second]]):
        std = (direction @ Q @ direction).sqrt()
        scores = ((outputs - M[:, None]) @ direction / std[:, None]).sort(1).values
        gap = (torch.special.ndtr(scores) - steps).abs().amax(1) + 0.5 / draws
        distance = torch.maximum(distance, torch.where(std > 0, gap, 0.0))
    return distance


@torch.no_grad()
def distance_moved(net: Network) -> Movement:
    """The two sides of ||m - m0||^2 + ||s - s0||^2 <= 2 KL, which shows that training is lazy."""
    if net.shards.size > 1:
        raise ValueError("this diagnostic needs the whole network: use net.whole()")
    moved = sum(
        float(
            (
                (
                    (t.mean - t.prior_mean).double().square()
                    + (t.std - t.prior_std).double().square()
                )
                / t.prior_std.double().square()
            ).sum()
        )
        for t in gaussians(net)
    )
    return Movement(moved, 2 * float(net.kl(torch.float64)))
