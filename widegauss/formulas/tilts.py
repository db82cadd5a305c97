"""Where to move the points, so that they meet a rare event.

For any vector g, the logits' means may move by Q g if a point with the noise n then has the weight
exp(-g n - g Q g / 2). The choice of g sets the error of an average, and never its expectation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.formulas.covariance import Covariance

_ABSENT = -1e30
_STEPS = 6
_NEGLIGIBLE = -60  # nats; products of subnormal numbers are slow


class Tilts(NamedTuple):
    direction: Tensor  # g: [rows, tilts, q]
    offset: Tensor  # -g Q g / 2: [rows, tilts]
    mean: Tensor  # M + Q g


def _tilted(M: Tensor, Q: Covariance, direction: Tensor) -> Tilts:
    shift = Q.times(direction)
    return Tilts(direction, -0.5 * (direction * shift).sum(2), M[:, None] + shift)


def toward_errors(M: Tensor, Q: Covariance, label: Tensor) -> Tilts:
    """One tilt, for a loss that is small because rivals seldom come near the label, [rows, 1].

    It follows a mix of the rivals' leads until that is level with the label, or for a lead under
    its own variance, by that variance. A loss that is not small gets next to no tilt.
    """
    own = torch.zeros_like(M).scatter(1, label, 1.0)
    lead = (M - M.gather(1, label)).nan_to_num(0.0, -_ABSENT, _ABSENT).clamp(_ABSENT, -_ABSENT)
    variance = Q.variance_around(own) + 1e-30
    # About the log of the loss against each rival alone.
    danger = torch.where(lead < -variance, lead + variance / 2, -lead.square() / (2 * variance))
    danger = torch.where(lead > 0, lead, danger).scatter(1, label, -torch.inf)
    mix = danger.softmax(1)
    whole = _tilted(torch.zeros_like(M), Q, (mix - own)[:, None])
    behind = (torch.xlogy(mix, mix) - mix * lead).sum(1, keepdim=True)
    share = (behind / (1e-30 - 2 * whole.offset.clamp(max=0))).clamp(0, 1)
    share = share * (-2 * danger.logsumexp(1, keepdim=True)).sigmoid()
    return Tilts(
        share[..., None] * whole.direction,
        share.square() * whole.offset,
        torch.addcmul(M[:, None], share[..., None], whole.mean),
    )


def toward_each_class(M: Tensor, Q: Covariance) -> Tilts:
    """For each class k, the peak of its softmax times the logits' density.

    There g = e_k - p, where p = softmax(M + Q g). Each step moves p toward that softmax, as far as
    is sure to gain: Frank and Wolfe's method, which converges at any variance.
    """
    own = torch.eye(M.shape[1], dtype=M.dtype, device=M.device)
    M, tiny = M.clamp(min=_ABSENT), torch.finfo(M.dtype).tiny
    p = M.softmax(1)[:, None].expand(-1, len(own), -1)
    moved = M[:, None] + Q.times(own - p)
    for _ in range(_STEPS):
        logs = (moved - moved.amax(2, keepdim=True)).clamp(min=_NEGLIGIBLE)
        powers = logs.exp()
        total = powers.sum(2, keepdim=True)
        step = powers / total - p
        shift = Q.times(step)
        gap = (p * ((p + tiny).log() - logs)).sum(2, keepdim=True) + total.log()
        length = (gap / (step * shift).sum(2, keepdim=True).clamp(min=tiny)).clamp(0, 1)
        p, moved = torch.addcmul(p, length, step), torch.addcmul(moved, length, shift, value=-1)
    return _tilted(M, Q, own - p)
