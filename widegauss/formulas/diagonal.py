"""log P(correct) for independent outputs, on the same nodes as csrc/math/diagonal.h.

That file explains the method. The work is in float64, with a row for each example.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import erfcx, log_ndtr

from widegauss._utils.precision import float64_device, to_float64
from widegauss._utils.transforms import values_can_be_read
from widegauss.formulas.tiny_noise import with_ordinary_noise

_SUPPORT_DROP = 16
_RARE_ERROR = 0.01
_FAR_SCORE, _NO_RIVAL = 1e15, 64
MASKED_MEAN = -1e100  # a lower mean, such as -inf, counts as this
_MODE_STEPS, _LEFT_STEPS, _RIGHT_STEPS = 12, 5, 2
_STEEP, _STEEPEST = 4, 16384
_STEEP_DROP, _STEEP_POINTS, _STEEP_EFFORT = 22, 32, 4
_FIRST_OFFSET, _EVEN_SPAN = 0.1, 6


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


def log_sum_exp(terms: Tensor) -> Tensor:
    """Over dimension 1. For huge terms, the shares in torch's own gradient sum to over 1."""
    peak = terms.detach().amax(1, keepdim=True)
    return peak[:, 0] + (terms - peak).logsumexp(1)


def _shape_at(a: Tensor, b: Tensor, t: Tensor, density: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the integrand, with its slope and minus its second derivative.

    With `density` 0, the integrand lacks its factor d(t).
    """
    z = a + b * t[:, None]
    hazard = _hazard(z)
    bend = torch.where(z < -30, 1.0, hazard * (hazard + z))
    height, slope = log_ndtr(z).sum(1) - density * t * t / 2, (b * hazard).sum(1) - density * t
    return height, slope, (b * b * bend).sum(1) + density


def _left_end(
    a: Tensor, b: Tensor, t: Tensor, top: Tensor, drop: float, effort: int, density: int
) -> Tensor:
    """The first point from t on where the integrand is at most `drop` nats below `top`."""
    radius = (2 * (drop - top)).sqrt()
    t = torch.maximum(t, torch.where(b > 0, -(radius[:, None] + a) / b, -math.inf).amax(1))
    for _ in range(_LEFT_STEPS * effort):
        height, slope, _ = _shape_at(a, b, t, density)
        fallen = top - height
        nearer = t + 2 * (fallen - (fallen * drop).sqrt()) / slope
        t = torch.where((fallen > drop) & (slope > 0), nearer, t)
    return t


def _over_errors(margin: Tensor, b: Tensor, drop: float) -> tuple[Tensor, Tensor]:
    """The start and the end of the range of t that makes errors."""
    radius = (margin.amin(1, keepdim=True).clamp(max=40).square() + 2 * drop).sqrt()
    chord = ((radius - margin) * (radius + margin)).sqrt()
    reach = torch.where(margin < radius, (chord - margin * b) / (1 + b * b).sqrt(), -radius)
    return -radius[:, 0], torch.maximum(reach, 1 - radius).amax(1)


def _over_support(a: Tensor, b: Tensor, drop: float, effort: int) -> tuple[Tensor, Tensor]:
    """The start and the end of the integrand's support."""
    mode = (-a * b / (1 + b * b)).amax(1).clamp(min=0)
    top, slope, curvature = _shape_at(a, b, mode)
    for _ in range(_MODE_STEPS * effort):
        mode = mode + slope / curvature
        top, slope, curvature = _shape_at(a, b, mode)
    widest = math.sqrt(2 * drop)
    width = widest / curvature.sqrt()

    right = width
    for _ in range(_RIGHT_STEPS):
        height, slope, _ = _shape_at(a, b, mode + right)
        right = torch.where(slope < 0, right + (top - height - drop) / slope, right)
        right = torch.maximum(right, width).clamp(max=widest)
    start = _left_end(a, b, mode - width, top, drop, effort, density=1)
    return torch.minimum(start, mode), mode + right


def _midpoints(count: int, like: Tensor) -> Tensor:
    return (torch.arange(count, dtype=like.dtype, device=like.device) + 0.5) / count


def _gentle_nodes(a: Tensor, b: Tensor, margin: Tensor, rare: Tensor, points: int) -> list[Tensor]:
    """The nodes t and their lengths dt, both [rows, points]."""
    ranges = _over_errors(margin, b, _SUPPORT_DROP), _over_support(a, b, _SUPPORT_DROP, 1)
    start, end = (torch.where(rare, *pair)[:, None] for pair in zip(*ranges, strict=True))
    u = _midpoints(points, a)
    t = start + (end - start) * torch.where(rare[:, None], u, u * u)
    return [t, (end - start) / points * torch.where(rare[:, None], 1.0, 2 * u)]


def _steep_nodes(a: Tensor, b: Tensor, margin: Tensor, rare: Tensor, points: int) -> list[Tensor]:
    """As `_gentle_nodes`, and then where the first node's cell begins, [rows]."""
    start, end = _over_errors(margin, b, _STEEP_DROP)
    start = _left_end(a, b, start, torch.zeros_like(start), _STEEP_DROP, 2, density=0)
    ranges = (start, torch.maximum(end, start + 1)), _over_support(a, b, _STEEP_DROP, 2)
    start, end = (torch.where(rare, *pair)[:, None] for pair in zip(*ranges, strict=True))
    finest = _FIRST_OFFSET / _shape_at(a, b, start[:, 0])[2].sqrt()[:, None]
    unit = torch.maximum((end - start) / _EVEN_SPAN, finest)
    first = (finest / unit).log()
    u = first + (_EVEN_SPAN - first) * _midpoints(points, a)
    dt = unit * u.sigmoid() * (_EVEN_SPAN - first) / points
    return [start + unit * u.exp().log1p(), dt, (start + unit * first.exp().log1p())[:, 0]]


def _nodes(a: Tensor, b: Tensor, points: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The nodes t and the log of d(t) dt, both [rows, nodes], whether an error is rare, and the
    chance of the errors that lie left of the nodes. A gentle row's spare nodes have no weight."""
    margin = a / (1 + b * b).sqrt()
    rare = torch.special.ndtr(-margin).sum(1) < _RARE_ERROR
    steep = b.amax(1, keepdim=True) > _STEEP
    (t, dt), beyond = _gentle_nodes(a, b, margin, rare, points), torch.zeros_like(a[:, 0])
    if not (a.is_cpu and values_can_be_read(a)) or steep.any():  # a GPU is never waited for
        count = _STEEP_EFFORT * max(points, _STEEP_POINTS)
        steep_t, steep_dt, edge = _steep_nodes(a, b, margin, rare, count)
        t = torch.where(steep, steep_t, pad(t, (0, count - points)))
        dt = torch.where(steep, steep_dt, pad(dt, (0, count - points)))
        beyond = torch.where(steep[:, 0], log_ndtr(edge).exp(), 0.0)
    return t, dt.log() - t * t / 2 - math.log(2 * math.pi) / 2, rare, beyond


def _root(variance: Tensor, least: Tensor | float) -> Tensor:
    """The deviation, raised to `least`. A raised one takes no gradient."""
    free = variance.detach().sqrt() > least
    return torch.where(free, torch.where(free, variance, 1.0).sqrt(), least)


def diagonal_log_correct(M: Tensor, D: Tensor, target: Tensor, points: int) -> Tensor:
    label, rivals = label_and_rivals(target, M.shape[1])
    M = M.clamp(min=MASKED_MEAN)
    valid = (label[:, 0] == target) & (M.isfinite() & D.isfinite() & (D >= 0)).all(1)

    gap = M.gather(1, label) - M.gather(1, rivals)
    own_sigma = _root(D.gather(1, label), 0.0)
    sigma = _root(D.gather(1, rivals), own_sigma.detach() / _STEEPEST)
    noisy = sigma > 0
    hopeless = (~noisy & (gap <= 0)).any(1)  # a tie is an error
    sigma = torch.where(noisy, sigma, 1.0)
    matters = noisy & (gap < _NO_RIVAL * (own_sigma + sigma))
    a = torch.where(matters, (gap / sigma).clamp(-_FAR_SCORE, _FAR_SCORE), _FAR_SCORE)
    b = torch.where(a < _FAR_SCORE, own_sigma / sigma, 0.0)

    t, log_mass, rare, beyond = _nodes(a.detach(), b.detach(), points)
    log_product = log_cdf(a[:, None] + b[:, None] * t[:, :, None]).sum(2)
    misses = torch.where(rare, beyond - (log_mass.exp() * log_product.expm1()).sum(1), 0.0)
    log_total = log_sum_exp(log_mass + log_product)
    log_total = log_total - log_total.detach().clamp(min=0)
    log_p = torch.where(hopeless, -math.inf, torch.where(rare, torch.log1p(-misses), log_total))
    # An invalid row is NaN, and so are its gradients.
    poison = torch.where(valid, 0.0, math.nan)[:, None]
    return log_p + (poison * M + poison * D).sum(1)


def diagonal_error_probability(
    M: Tensor, D: Tensor, target: Tensor, points: int, log_correct: bool
) -> Tensor:
    """P(error) for each row, or log P(correct), in the dtype of M."""
    if log_correct:
        M, D = with_ordinary_noise(M, D)
    labels = target.to(float64_device(M.device))
    log_p = diagonal_log_correct(to_float64(M), to_float64(D), labels, points)
    return (log_p if log_correct else 0 - log_p.expm1()).to(M.dtype).to(M.device)
