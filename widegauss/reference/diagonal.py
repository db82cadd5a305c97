"""log P(correct) for independent outputs, on the same nodes as csrc/math/diagonal.h.

That file explains the method. The work is in float64, with a row for each example.
"""

import math

import torch
from torch import Tensor
from torch.special import erfcx, log_ndtr

from widegauss._utils.precision import float64_device, to_float64

_SUPPORT_DROP = 16
_RARE_ERROR = 0.01
_FAR_SCORE = 1e15
_MODE_STEPS, _LEFT_STEPS, _RIGHT_STEPS = 12, 5, 2


def label_and_rivals(target: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each row's label [rows, 1], brought into range, and its other classes [rows, classes - 1]."""
    label = target.clamp(0, classes - 1)[:, None]
    others = torch.arange(classes - 1, device=target.device)
    return label, others + (others >= label)


def _hazard(z: Tensor) -> Tensor:
    """d(z) / N(z)"""
    return math.sqrt(2 / math.pi) / erfcx(-z / math.sqrt(2))


def log_cdf(z: Tensor) -> Tensor:
    """log N(z). The gradient of torch's own cancels to noise far in the tail."""
    low = z.clamp(max=-1)
    tail = (erfcx(-low / math.sqrt(2)) / 2).log() - low * low / 2
    return torch.where(z < -1, tail, log_ndtr(z.clamp(min=-1)))


def _shape_at(a: Tensor, b: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the integrand, with its slope and minus its second derivative."""
    z = a + b * t[:, None]
    hazard = _hazard(z)
    bend = torch.where(z < -30, 1.0, hazard * (hazard + z))
    return log_ndtr(z).sum(1) - t * t / 2, (b * hazard).sum(1) - t, (b * b * bend).sum(1) + 1


def _over_errors(margin: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The start and the length of the range of t that makes errors."""
    radius = (margin.amin(1, keepdim=True).clamp(max=40).square() + 2 * _SUPPORT_DROP).sqrt()
    chord = ((radius - margin) * (radius + margin)).sqrt()
    reach = torch.where(margin < radius, (chord - margin * b) / (1 + b * b).sqrt(), -radius)
    return -radius[:, 0], (reach + radius).amax(1).clamp(min=1)


def _over_support(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The start and the length of the integrand's support."""
    mode = (-a * b / (1 + b * b)).amax(1).clamp(min=0)
    top, slope, curvature = _shape_at(a, b, mode)
    for _ in range(_MODE_STEPS):
        mode = mode + slope / curvature
        top, slope, curvature = _shape_at(a, b, mode)
    widest = math.sqrt(2 * _SUPPORT_DROP)
    width = widest / curvature.sqrt()

    radius = (2 * (_SUPPORT_DROP - top)).sqrt()
    wall = torch.where(b > 0, -(radius[:, None] + a) / b, -math.inf).amax(1)
    left = torch.minimum(mode - wall, width).clamp(min=0)
    for _ in range(_LEFT_STEPS):
        height, slope, _ = _shape_at(a, b, mode - left)
        drop = top - height
        nearer = left - 2 * (drop - (drop * _SUPPORT_DROP).sqrt()) / slope
        left = torch.where((drop > _SUPPORT_DROP) & (slope > 0), nearer.clamp(min=0), left)

    right = width
    for _ in range(_RIGHT_STEPS):
        height, slope, _ = _shape_at(a, b, mode + right)
        right = torch.where(slope < 0, right + (top - height - _SUPPORT_DROP) / slope, right)
        right = torch.maximum(right, width).clamp(max=widest)
    return mode - left, left + right


def _nodes(a: Tensor, b: Tensor, points: int) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes t and the log of d(t) dt, both [rows, points], and whether an error is rare."""
    margin = a / (1 + b * b).sqrt()
    rare = torch.special.ndtr(-margin).sum(1) < _RARE_ERROR
    ranges = zip(_over_errors(margin, b), _over_support(a, b), strict=True)
    start, length = (torch.where(rare, *pair)[:, None] for pair in ranges)
    u = (torch.arange(points, dtype=a.dtype, device=a.device) + 0.5) / points
    t = start + length * torch.where(rare[:, None], u, u * u)
    dt = length / points * torch.where(rare[:, None], 1.0, 2 * u)
    return t, dt.log() - t * t / 2 - math.log(2 * math.pi) / 2, rare


def _root(variance: Tensor, least: Tensor | float) -> Tensor:
    """The deviation, raised to `least`. A raised one takes no gradient."""
    free = variance.detach().sqrt() > least
    return torch.where(free, torch.where(free, variance, 1.0).sqrt(), least)


def diagonal_log_correct(M: Tensor, D: Tensor, target: Tensor, points: int) -> Tensor:
    label, rivals = label_and_rivals(target, M.shape[1])
    valid = (label[:, 0] == target) & (M.isfinite() & D.isfinite() & (D >= 0)).all(1)

    gap = M.gather(1, label) - M.gather(1, rivals)
    own_sigma = _root(D.gather(1, label), 0.0)
    sigma = _root(D.gather(1, rivals), own_sigma.detach() / max(points, 32))
    noisy = sigma > 0
    hopeless = (~noisy & (gap <= 0)).any(1)  # a tie is an error
    sigma = torch.where(noisy, sigma, 1.0)
    a = torch.where(noisy, (gap / sigma).clamp(-_FAR_SCORE, _FAR_SCORE), _FAR_SCORE)
    b = torch.where(a < _FAR_SCORE, own_sigma / sigma, 0.0)

    t, log_mass, rare = _nodes(a.detach(), b.detach(), points)
    log_product = log_cdf(a[:, None] + b[:, None] * t[:, :, None]).sum(2)
    misses = torch.where(rare, -(log_mass.exp() * log_product.expm1()).sum(1), 0.0)
    log_total = (log_mass + log_product).logsumexp(1)
    log_total = log_total - log_total.detach().clamp(min=0)
    log_p = torch.where(hopeless, -math.inf, torch.where(rare, torch.log1p(-misses), log_total))
    # An invalid row is NaN, and so are its gradients.
    poison = torch.where(valid, 0.0, math.nan)[:, None]
    return log_p + (poison * M + poison * D).sum(1)


def diagonal_error_probability(
    M: Tensor, D: Tensor, target: Tensor, points: int, log_correct: bool
) -> Tensor:
    """P(error) for each row, or log P(correct), in the dtype of M."""
    labels = target.to(float64_device(M.device))
    log_p = diagonal_log_correct(to_float64(M), to_float64(D), labels, points)
    return (log_p if log_correct else 0 - log_p.expm1()).to(M.dtype).to(M.device)
