"""The probability of an error, on the same lattice points as csrc/math/orthant.h."""

import math

import torch
from torch import Tensor

from widegauss._utils.precision import float64_device
from widegauss.formulas.diagonal import MASKED_MEAN, label_and_rivals, log_cdf, log_sum_exp
from widegauss.formulas.lattice import steps_on
from widegauss.formulas.sampling import WORD, philox
from widegauss.formulas.tiny_noise import with_ordinary_noise


def class_order(M: Tensor, Q: Tensor, target: Tensor) -> Tensor:
    """[rows, classes]: the label's rivals, the tightest margin first, and then the label."""
    label, rivals = label_and_rivals(target, M.shape[1])
    at_label = label[..., None]
    with_label = 0.5 * (Q.take_along_dim(at_label, 1)[:, 0] + Q.take_along_dim(at_label, 2)[..., 0])
    gap = M.gather(1, label) - M
    variance = (with_label.gather(1, label) - with_label) + (Q.diagonal(0, 1, 2) - with_label)
    certain = torch.where(gap > 0, math.inf, -math.inf)
    score = torch.where(variance > 0, gap / variance.sqrt(), certain).gather(1, rivals)
    return torch.cat([rivals.gather(1, score.argsort(dim=1, stable=True)), label], 1)


def permuted(M: Tensor, Q: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    rows = Q.gather(1, order[:, :, None].expand_as(Q))
    return M.gather(1, order), rows.gather(2, order[:, None].expand_as(Q))


def margins_of_last(M: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the last output minus each of the others."""
    Q = 0.5 * (Q + Q.mT)
    covariance = (Q[:, -1:, -1:] - Q[:, -1:, :-1]) + (Q[:, :-1, :-1] - Q[:, :-1, -1:])
    return M[:, -1:] - M[:, :-1], covariance


def margins(M: Tensor, Q: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of F_y - F_k over the other classes k, the tightest first."""
    return margins_of_last(*permuted(M, Q, class_order(M, Q, target)))


def negligible_share(dtype: torch.dtype) -> float:
    """A margin counts as determined by the earlier ones if they leave it less of its variance."""
    return 1e-7 if dtype == torch.float32 else 1e-14


def _quantile(log_p: Tensor) -> Tensor:
    """The z with log N(z) = log_p. Newton's steps carry the derivatives."""
    fixed = log_p.detach()
    far = -torch.sqrt(-2 * fixed - torch.log(-4 * math.pi * fixed))
    z = torch.where(fixed < -600, far, torch.special.ndtri(fixed.exp()))
    for _ in range(2):
        ratio = math.sqrt(math.pi / 2) * torch.special.erfcx(-z / math.sqrt(2))
        z = z + (log_p - log_cdf(z)) * ratio
    return z


def _coordinates(seed: Tensor, rows: int, points: int, dimensions: int) -> Tensor:
    """[rows, points, dimensions], inside (0, 1)."""
    device = seed.device
    example, block = (
        torch.arange(rows, device=device)[:, None],
        torch.arange(-(-dimensions // 4), device=device),
    )
    shift = philox(seed, [block, example & WORD, example >> 32, block * 0]).flatten(1)
    steps = steps_on(device, points, dimensions)
    word = (
        torch.arange(points, device=device)[:, None] * steps + shift[:, None, :dimensions]
    ) & WORD
    return ((torch.minimum(word, WORD - word) >> 8).double() + 0.5) * 2**-23


def _log_weights(M: Tensor, Q: Tensor, target: Tensor, points: int, seed: Tensor) -> Tensor:
    """[rows, points] in float64. The mean of their exponentials estimates P(correct)."""
    rows, classes = M.shape
    labelled = (target >= 0) & (target < classes)
    single = M.dtype == torch.float32
    M = M.double().clamp(min=MASKED_MEAN)
    mean, rest = margins(M, Q.double(), target)
    variance, own = rest.diagonal(dim1=1, dim2=2), Q.diagonal(dim1=1, dim2=2)
    rounding = (1e-5 if single else 1e-13) * 2 * own.amax(1, keepdim=True)
    valid = labelled & (own >= 0).all(1) & (variance >= -rounding).all(1)
    valid = valid & M.isfinite().all(1) & Q.isfinite().flatten(1).all(1)
    points = 1 if classes == 2 else points
    log_u = _coordinates(seed, rows, points, classes - 2).log()
    flag = torch.where(valid, 1.0, math.nan)[:, None]
    centre = (mean * flag)[:, None].expand(rows, points, classes - 1)
    log_weight = torch.zeros_like(centre[..., 0])
    for i in range(classes - 1):
        free = (rest[:, 0, 0] > negligible_share(Q.dtype) * variance[:, i].abs())[:, None]
        pivot = torch.where(free, rest[:, 0, :1] * flag, 1.0).sqrt()
        log_mass = log_cdf((centre[..., 0] / pivot).clamp(-1e100, 1e100))
        certain = torch.where(centre[..., 0] > 0, 0.0, -math.inf)  # a tie is an error
        log_weight = log_weight + torch.where(free, log_mass, certain)
        if i < classes - 2:
            column = torch.where(free, rest[:, 1:, 0] / pivot, 0.0)
            noise = -_quantile(log_u[..., i] + torch.where(free, log_mass, 0.0))
            centre = centre[..., 1:] + noise[..., None] * column[:, None]
            rest = rest[:, 1:, 1:] - column[:, :, None] * column[:, None]
    return log_weight + (flag - 1)


def _log_mean(log_weight: Tensor) -> Tensor:
    error = -log_weight.expm1().mean(1)
    hopeless = log_weight.amax(1) == -math.inf
    finite = torch.where(hopeless[:, None], 0.0, log_weight)
    far = torch.where(hopeless, -math.inf, log_sum_exp(finite) - math.log(log_weight.shape[1]))
    return torch.where(error < 0.5, torch.log1p(-error.clamp(max=0.5)), far)


def error_probability(
    M: Tensor, Q: Tensor, target: Tensor, seed: Tensor, points: int, log_correct: bool
) -> Tensor:
    """P(error) for each row, or log P(correct). A label out of range gives NaN."""
    if log_correct:
        M, Q = with_ordinary_noise(M, Q)
    host = float64_device(M.device)
    log_weight = _log_weights(M.to(host), Q.to(host), target.to(host), points, seed.to(host))
    result = _log_mean(log_weight) if log_correct else -log_weight.expm1().mean(1)
    return result.to(M.dtype).to(M.device)
