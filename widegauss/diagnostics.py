"""Checks of the Gaussian approximations, and of how far training moved. None of this certifies."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from widegauss import ops
from widegauss._utils import checks
from widegauss._utils.precision import to_float64
from widegauss.certificates.kinds.berry_esseen import hidden_tiles, third_moments
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network
from widegauss.ops.arguments import Seed
from widegauss.ops.low_rank import LowRank
from widegauss.propagation.model.arguments import InputStd, WeightStd, checked_model, checked_seed
from widegauss.propagation.model.model import flat
from widegauss.propagation.model.pure import Outputs
from widegauss.propagation.model.sampler import Sampler
from widegauss.propagation.propagate import propagate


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


def _mean_and_covariance(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Of `draws` [rows, n, q]."""
    mean = draws.mean(1)
    centred = draws - mean[:, None]
    return mean, centred.mT @ centred / (draws.shape[1] - 1)


@dataclass(frozen=True)
class MomentError:
    """How far M and Q are from those of real draws. Errors are root mean squares over examples."""

    mean: float  # the error of M, in deviations of the outputs
    covariance: float  # the error of Q, relative, in the Frobenius norm
    floor: float  # the `covariance` that the exact Q would show, since the draws are finitely many
    mean_floor: float  # the same for `mean`
    variance_ratio: float  # the trace of Q over that of the draws, averaged over examples

    @classmethod
    def of(cls, M: Tensor, Q: Tensor | LowRank, draws: Tensor) -> "MomentError":
        """For M [B, q] from any method, against `draws` [n, B, q]. Q is [B, q, q], a `LowRank`, or
        variances [B, q], which are compared with the draws' variances alone."""
        n, (M, draws) = len(draws), (to_float64(t.detach()) for t in (M, draws))
        is_masked = (draws == M).all(0)  # such as -inf, which has no mean to subtract
        M, draws = M.masked_fill(is_masked, 0), draws.masked_fill(is_masked, 0)
        varies = (draws != draws[0]).any(0).any(1)
        if not varies.all():
            raise ValueError(
                f"the outputs of example {int(varies.int().argmin())} are the same in every draw, "
                "so there is nothing to compare with: give a deviation that reaches them"
            )
        mean = draws.mean(0)
        centred = (draws - mean).transpose(0, 1)
        trace = centred.square().sum((1, 2)) / (n - 1)
        found, error, size, fourth = _beside_draws(Q, centred)
        return cls(
            mean=float(((M - mean).square().sum(1) / trace).mean().sqrt()),
            covariance=float((error / size).mean().sqrt()),
            floor=float(((fourth / size - 1).clamp(min=0).mean() / n).sqrt()),
            mean_floor=n**-0.5,
            variance_ratio=float((found / trace).mean()),
        )


def _beside_draws(Q: Tensor | LowRank, centred: Tensor) -> tuple[Tensor, ...]:
    """For draws [B, n, q]: the trace of Q, and the squared norms of its error, of the draws'
    covariance, and on average of one draw's part in that."""
    scale, squares = 1 / (centred.shape[1] - 1), centred.square()
    variance, fourth = scale * squares.sum(1), squares.sum(2).square().mean(1)
    if isinstance(Q, LowRank):  # with no matrix of q x q
        factor, diagonal = to_float64(Q.factor.detach()), to_float64(Q.diagonal.detach())
        found = diagonal + factor.square().sum(2)
        gram = centred @ centred.mT if centred.shape[1] < centred.shape[2] else centred.mT @ centred
        size = (scale * gram).square().sum((1, 2))
        own = (factor.mT @ factor).square().sum((1, 2)) + (diagonal * (2 * found - diagonal)).sum(1)
        common = scale * (centred @ factor).square().sum((1, 2)) + (diagonal * variance).sum(1)
        return found.sum(1), (own - 2 * common + size).clamp(min=0), size, fourth
    Q = to_float64(Q.detach())
    if Q.dim() == 2:
        error, size = (Q - variance).square().sum(1), variance.square().sum(1)
        return Q.sum(1), error, size, squares.square().sum(2).mean(1)
    real = scale * centred.mT @ centred
    error, size = (Q - real).square().sum((1, 2)), real.square().sum((1, 2))
    return Q.diagonal(0, 1, 2).sum(1), error, size, fourth


@torch.no_grad()
def moment_error(
    model: nn.Module,
    x: Any,
    weight_std: WeightStd = None,
    input_std: InputStd = None,
    dropout: bool = False,
    outputs: Outputs = None,
    covariance: str = "full",
    *,
    method: str | None = None,
    posterior: Any = None,
    joint: bool = False,
    draws: int = 1000,
    seed: int | None = None,
) -> MomentError:
    """Compares `propagate` with further, independent runs of the real noisy model.

    Args:
        model, x, weight_std, input_std, dropout, outputs, covariance, posterior, joint: as in
            `propagate`.
        method: as there. The runs are real for "linear" too, so they show what linearising loses.
        draws: how many runs.
        seed: fixes them. None draws from torch's global generator.

    Returns:
        A `MomentError`. Where its `covariance` is near its `floor`, the draws cannot tell Q from
        the truth.
    """
    checks.size("draws", draws, "draws", least=4)
    seed = checked_seed(seed)
    options: dict[str, Any] = {"method": method, "posterior": posterior, "joint": joint}
    M, Q = propagate(model, x, weight_std, input_std, dropout, outputs, covariance, **options)
    checks.fits_in_memory(f"{draws:,} draws of {M.numel():,} outputs", 32 * draws * M.numel())
    with torch.inference_mode(False), torch.enable_grad():  # the model may take gradients
        given = model, x, weight_std, input_std, dropout, outputs, posterior
        noisy = checked_model(*given, copies_parameters=True, seed=seed)
        first = checks.LIMITS["draws"]  # `propagate` makes none of these draws
        groups = Sampler.of(noisy).draws(noisy, range(first, first + draws))
        real = torch.cat([some.detach() for _, some in groups])
    if joint:
        return MomentError.of(M.reshape(1, -1), Q[None], real.flatten(1)[:, None])
    if isinstance(Q, LowRank):
        Q = LowRank(Q.factor.reshape(len(M), -1, Q.factor.shape[-1]), flat(Q.diagonal))
    return MomentError.of(flat(M), flat(Q) if covariance == "diagonal" else Q, real)


def _with_independent_units(net: Network) -> None:
    if len(net.head.layers) != 2 or net.sampled_body is not None or net.shards.size > 1:
        raise ValueError(
            "this diagnostic needs one hidden layer, in one process, with no stochastic layer "
            "below it"
        )


@torch.no_grad()
def central_limit_bound(net: Network, x: Any) -> CentralLimit:
    """Bounds how far the outputs are from Gaussian, by the paper's central limit theorem.

    With m and s the output layer's means and deviations at unit scale, and an upper bound in place
    of E|phi_j|^3:

        B = sqrt(q) H / Theta^(3/2)
        H = sum_ij (2 |s_ij|^3 + 8 |m_ij|^3) E|phi_j|^3 / n
        Theta = sum_j E[phi_j^2] min_i s_ij^2 / n

    Args:
        net: a network with one hidden layer.
        x: the inputs, [rows, ...].

    Returns:
        A `CentralLimit`, of tensors [rows].
    """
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
    """Measures how far the outputs are from Gaussian.

    With several hidden layers, it also counts the error of their approximate M and Q. Stochastic
    layers below the head leave no closed form, so the Gaussian then has the draws' own moments.

    Args:
        net: a stochastic network.
        x: the inputs, [rows, ...].
        draws, seed: as in `Network.sample`.

    Returns:
        [rows]: the largest Kolmogorov distance of an output, or of a difference of two. These are
        half-spaces, so up to sampling noise (about 1.2 / sqrt(draws)) it is a lower bound on what
        `central_limit_bound` bounds from above.
    """
    checks.size("draws", draws, "draws")
    x = net.place(x)
    outputs = net.sample(x, draws=draws, seed=seed).double()
    if net.sampled_body is None:
        M, Q = (t.double() for t in net(x))
    else:
        M, Q = _mean_and_covariance(outputs)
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
    """How far training has moved the weights, which shows that it is lazy.

    Args:
        net: a stochastic network.

    Returns:
        A `Movement`, with the two sides of ||m - m0||^2 + ||s - s0||^2 <= 2 KL.
    """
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
