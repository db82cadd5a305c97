"""The softmax of independent Gaussian logits, on the same nodes as csrc/math/independent.h.

That file explains the method. The work is in float64, with a row for each example.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import erfcx

from widegauss.activations.closed_forms import density, tail
from widegauss.formulas import gumbel
from widegauss.formulas.logits import checked_labels, checked_rows
from widegauss.formulas.tiles import Tiling, elements_in_a_tile, summed

_EULER = 0.5772156649015329
_DROPS, _SPACINGS = (8.5, 30.0), (0.8, 0.28)  # of the coarse rule, and of the fine one
_QUIET = 1e-4
_REACH, _LIVE_DEVIATIONS, _LIVE_NATS = 12.0, 13.0, 90.0
_SERIES_LIMIT, _SERIES_VARIANCE = 3.0, 30.0
_EVEN_SHARE, _LEAST_EVEN = 0.65, 7.0
_LEAST_SHARE, _LEAST_VARIANCE = 2.0**-28, 1e-30
_OWN_START = 0.9
_NODE_STEP = 16
_UNCOUNTED_NODES = 512  # where the rows' own counts cannot be read, as under vmap
_ABSENT = -1e30


class _Rule(NamedTuple):
    """Means and nodes are measured from the left end of the integral."""

    mean: Tensor  # [rows, q]
    variance: Tensor
    near: Tensor  # the classes that take a whole curve
    in_series: Tensor
    nodes: Tensor  # [rows, nodes]; a row's spare ones have no weight
    weights: Tensor
    sets_start: Tensor  # the classes that have no H left of the start


def _reach(D: Tensor, drop: Tensor, softmax: bool) -> Tensor:
    if not softmax:
        return _REACH * D.sqrt()
    return ((2 * drop).log().square() + D * (3 * drop + 2.5 * D).clamp(max=_REACH**2)).sqrt()


def _rise(D: Tensor, nats: Tensor, softmax: bool) -> Tensor:
    gaussian = (2 * D * nats).sqrt()
    return torch.where(nats > D / 2, nats + D / 2, gaussian) if softmax else gaussian


def _left_end(m: Tensor, D: Tensor, drop: Tensor, softmax: bool) -> Tensor:
    start = (m - _reach(D, drop, softmax)).amax(1, keepdim=True)
    if not softmax:
        return start
    shared = (m.softmax(1).square() * D).sum(1, keepdim=True)
    return start.maximum(m.logsumexp(1, keepdim=True) - _reach(shared, drop, softmax))


def _is_live(mean: Tensor, D: Tensor, softmax: bool) -> Tensor:
    return mean + _LIVE_DEVIATIONS * D.sqrt() + softmax * _LIVE_NATS >= 0


def _most(counts: Tensor) -> int:
    if torch.compiler.is_compiling():
        return _UNCOUNTED_NODES
    try:
        return int(counts.max()) if len(counts) else 1
    except RuntimeError:
        return _UNCOUNTED_NODES


def _rule(M: Tensor, variance: Tensor, softmax: bool, fine: bool) -> _Rule:
    M = (M - M.detach().amax(1, keepdim=True)).clamp(min=_ABSENT)
    m, D = M.detach(), variance.detach()
    is_fine = fine | (softmax & ((m.exp() * D).sum(1, keepdim=True) < _QUIET))
    drop, spacing = (
        torch.where(is_fine, m.new_full((), pair[1]), pair[0]) for pair in (_DROPS, _SPACINGS)
    )
    start = _left_end(m, D, drop, softmax)
    if not softmax:
        widest = (D * _is_live(m - start, D, softmax)).amax(1, keepdim=True)
        least = (_LEAST_SHARE * widest).clamp(min=_LEAST_VARIANCE)
        variance = torch.where(least < D, variance, least)
        D = variance.detach()
        start = _left_end(m, D, drop, softmax)
    live = _is_live(m - start, D, softmax)
    widest = (D * live).amax(1, keepdim=True)
    narrowest = torch.where(live, D, math.inf).amin(1, keepdim=True)
    log_count = live.sum(1, keepdim=True).to(m).log()

    end, in_series = _rise(widest, log_count + drop, softmax), torch.zeros_like(live)
    if softmax:
        exponent = torch.where(live | (D <= _SERIES_VARIANCE), m + D / 2, _ABSENT)
        end = end.minimum(exponent.logsumexp(1, keepdim=True) + _rise(widest, drop, softmax))
        first = (exponent - start).exp()
        growth = D.expm1() * (1 + D.exp() / 2) * first * (1 + 2 * first)
        in_series = (D <= _SERIES_VARIANCE) & (growth < _SERIES_LIMIT)

    sharpness = 1 + 2 * log_count
    finest, coarsest = (spacing * (softmax + v / sharpness).sqrt() for v in (narrowest, widest))
    even = _reach(widest, drop, softmax) + (widest * (sharpness - 1)).sqrt()
    growth_nodes = (_EVEN_SHARE * even).clamp(min=softmax * _LEAST_EVEN) / coarsest
    unit = growth_nodes * finest
    span = ((end - start) / unit).asinh()
    counts = (growth_nodes * span / _NODE_STEP).ceil() * _NODE_STEP
    most = _most(counts)
    counts, places = counts.clamp(max=most), torch.arange(most, device=m.device) + 0.5
    u = span * (places / counts).clamp(max=1)
    weights = unit * u.cosh() * span / counts * (places < counts)
    sets_start = m - start >= _OWN_START * _reach(D, drop, softmax)
    return _Rule(
        M - start, variance, live & ~in_series, in_series, unit * u.sinh(), weights, sets_start
    )


def _mills_ratio(z: Tensor) -> Tensor:
    return math.sqrt(math.pi / 2) * erfcx(z / math.sqrt(2))


def _with_gumbel(x: Tensor, D: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The chances that N(0, D) plus a Gumbel variable is below and above x, and its density."""
    variance = D + gumbel.VARIANCE
    sigma = variance.sqrt()
    z = (x - gumbel.MEAN) / sigma
    bell, power = density(z), (sigma * (sigma / 2 - z)).clamp(max=0).exp()

    def scaled_cdf(past: Tensor, factor: Tensor) -> Tensor:
        side = bell * _mills_ratio(torch.where(past > 0, past, -past))
        return torch.where(past > 0, factor - side, side)

    first = gumbel.FIRST * scaled_cdf(z - sigma, power)
    second = gumbel.SECOND * scaled_cdf(z - 2 * sigma, variance.clamp(max=60).exp() * power**2)
    rest, rate, older, old = first + second, z / sigma, torch.zeros_like(z), bell / sigma
    own = first + 2 * second + gumbel.HERMITE[0] * old
    for j, weight in enumerate(gumbel.HERMITE[1:]):
        older, old = old, rate * old - j / variance * older
        rest, own = rest + weight * older, own + weight * old
    return tail(-z) - rest, tail(z) + rest, own


def _curves(
    softmax: bool, nodes: Tensor, mean: Tensor, D: Tensor, near: Tensor, in_series: Tensor
) -> tuple[Tensor, Tensor]:
    """The log of each class's distribution function, and its slope: [rows, q, nodes]."""
    x, near, in_series = nodes[:, None] - mean[..., None], near[..., None], in_series[..., None]
    near_x, near_D = torch.where(near, x, 0.0), torch.where(near, D[..., None], 1.0)
    if softmax:
        below, above, own = _with_gumbel(near_x, near_D)
    else:
        z = near_x / near_D.sqrt()
        below, above, own = tail(-z), tail(z), density(z) / near_D.sqrt()
    possible = near & (below > 1e-100)
    below = below.clamp(min=1e-100)
    log_cdf = torch.where(above < 0.5, (-above.clamp(max=0.5)).log1p(), below.log())
    log_cdf, slope = log_cdf * near, own / below * possible
    if not softmax:
        return log_cdf, slope
    far_D = torch.where(in_series, D[..., None], 0.0)
    first, a = torch.where(in_series, far_D / 2 - x, _ABSENT).clamp(max=20).exp(), far_D.expm1()
    second, third = a * first**2 / 2, a * a * (a + 3) * first**3 / 6
    return log_cdf - first + second - third, slope + first - 2 * second + 3 * third


def _over_nodes(function: Callable[..., tuple[Tensor]], rule: _Rule, *more: Tensor) -> Tensor:
    """The sum of `function`, a few nodes at a time."""
    nodes = rule.nodes.shape[1]
    tile = max(1, elements_in_a_tile(rule.mean) // max(1, rule.mean.numel()))
    tiling = Tiling(function, [None] * 4 + [-1, -1] + [None] * len(more), nodes, tile)
    return summed(tiling, *rule[:6], *more)[0]


def _shares(softmax: bool, *operands: Tensor) -> tuple[Tensor]:
    *classes, nodes, weights = operands
    log_cdf, slope = _curves(softmax, nodes, *classes)
    return ((slope * (weights * log_cdf.sum(1).exp())[:, None]).sum(2),)


def independent_probabilities(M: Tensor, D: Tensor, softmax: bool, fine: bool) -> Tensor:
    """E[softmax], or the chance that each class leads, in the dtype of M."""
    valid = (D >= 0).all(1)
    wide_M, wide_D, poison = checked_rows(M, [D], torch.ones_like(valid), valid)
    shares = _over_nodes(partial(_shares, softmax), _rule(wide_M, wide_D, softmax, fine))
    p = (shares / shares.sum(1, keepdim=True)).clamp(min=torch.finfo(M.dtype).tiny)
    return (p + poison[:, None]).to(M.dtype).to(M.device)


def _loss_terms(*operands: Tensor) -> tuple[Tensor]:
    *classes, nodes, weights, label, leads, sets_start = operands
    log_cdf = _curves(True, nodes, *classes)[0]
    at_label = label[..., None].expand(-1, -1, nodes.shape[1])
    own, rivals = log_cdf.gather(1, at_label)[:, 0], log_cdf.scatter(1, at_label, 0.0).sum(1)
    left = _curves(True, -nodes, *(each.gather(1, label) for each in classes))[0][:, 0]
    rest = torch.where(leads, left.exp() * ~sets_start, -own.expm1())
    return ((weights * (rest - own.exp() * rivals.expm1())).sum(1),)


def independent_cross_entropy(
    M: Tensor, D: Tensor, target: Tensor, ignore_index: int, fine: bool
) -> Tensor:
    """E[cross_entropy] of each row, in the dtype of M. A label out of range gives NaN."""
    label, counted, in_range = checked_labels(target, M.shape[1], ignore_index)
    wide_M, wide_D, poison = checked_rows(M, [D], counted, in_range & (D >= 0).all(1))
    rule = _rule(wide_M, wide_D, True, fine)
    own_mean = rule.mean.gather(1, label)
    leads = own_mean > 1 + 1.5 * wide_D.gather(1, label).sqrt()
    # The rule raises a mean that is far behind, so the label's is taken anew.
    top = wide_M.detach().argmax(1, keepdim=True)
    start = (wide_M.gather(1, top) - rule.mean.gather(1, top)).detach()
    behind = torch.where(leads, 0.0, start - wide_M.gather(1, label) - _EULER)[:, 0]
    loss = _over_nodes(_loss_terms, rule, label, leads, rule.sets_start.gather(1, label)) + behind
    return (torch.where(counted.to(loss.device), loss, 0.0) + poison).to(M.dtype).to(M.device)
