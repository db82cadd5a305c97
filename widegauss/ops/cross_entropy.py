"""E[logsumexp(F) - F_label] for Gaussian logits F.

With each rival's lead over the label, that is E[softplus(logsumexp(leads))]. Any mix of the leads,
plus the entropy of its weights, is a Gaussian below their logsumexp, and its loss has a closed
form. Fixed points find only the rest, so the tails of the label and its nearest rival are exact.

Matrix products are in float64, where autocast leaves their gradients alone.
"""

import math

import torch
from torch import Tensor

from widegauss._utils.precision import to_float64
from widegauss.activations import Activation
from widegauss.formulas.diagonal import label_and_rivals
from widegauss.formulas.orthant import margins_of_last, permuted
from widegauss.ops.even_normals import mirrored_normals
from widegauss.ops.low_rank import LowRank
from widegauss.ops.moments.layer import LayerMoments
from widegauss.ops.moments.maximum import not_negative

_SOFTPLUS = Activation("softplus")
# Each variance grows by this share, so that a singular Q has a factor with finite derivatives.
_JITTER = 2**-11
_MASKED_LEAD = -1000  # a class that is further behind gets no weight in the mix


class _IndependentNoise:
    """The noise in the leads, from the logits' variances."""

    def __init__(self, D: Tensor, label: Tensor, rivals: Tensor) -> None:
        self.own, self.others = D.gather(1, label), D.gather(1, rivals)
        self.variances = self.own + self.others

    def variance_of_mix(self, weights: Tensor) -> Tensor:
        return self.own[:, 0] + (weights.square() * self.others).sum(1)

    def at_points(self, lead: Tensor, weights: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
        """The leads' logsumexp and their mix's noise, both [rows, 2 pairs]."""
        normals = mirrored_normals(lead, pairs, lead.shape[1] + 1)
        return self._at(lead[:, None], weights, normals[:, 0], normals[:, 1:])

    def _at(
        self, lead: Tensor, weights: Tensor, own: Tensor, others: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`at_points`, from each point's leads and its normals for the label and the rivals."""
        least = torch.finfo(lead.dtype).eps  # at 0, the root has no derivative
        own_noise, sigma = (self.own + least).sqrt() * own, (self.others + least).sqrt()
        total = torch.addcmul(lead, sigma[:, None], others).logsumexp(2)
        mixed = (to_float64(weights * sigma) @ to_float64(others).T).to(lead)
        return total - own_noise, mixed - own_noise


class _LowRankNoise(_IndependentNoise):
    """The same with a factor, whose columns move all the leads together."""

    def __init__(self, Q: LowRank, label: Tensor, rivals: Tensor) -> None:
        super().__init__(Q.diagonal, label, rivals)
        rows = torch.arange(len(label), device=label.device)[:, None]
        factor = Q.factor[rows, rivals] - Q.factor[rows, label]
        self.variances = self.variances + factor.square().sum(2)
        self.factor = to_float64(factor)

    def _factor_of_mix(self, weights: Tensor) -> Tensor:
        return (to_float64(weights)[:, None] @ self.factor)[:, 0]

    def variance_of_mix(self, weights: Tensor) -> Tensor:
        shared = self._factor_of_mix(weights).square().sum(1)
        return super().variance_of_mix(weights) + shared.to(weights)

    def at_points(self, lead: Tensor, weights: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
        _, rivals, rank = self.factor.shape
        normals = mirrored_normals(lead, pairs, 1 + rank + rivals)
        shared = to_float64(normals[:, 1 : 1 + rank]).expand(len(lead), -1, -1)
        moved = lead[:, None] + (shared @ self.factor.mT).to(lead)
        total, mixed = self._at(moved, weights, normals[:, 0], normals[:, 1 + rank :])
        return total, mixed + (shared @ self._factor_of_mix(weights)[..., None])[..., 0].to(lead)


class _CorrelatedNoise:
    """The same from a full covariance. A row whose Q is no covariance is NaN."""

    def __init__(self, Q: Tensor, label: Tensor, rivals: Tensor) -> None:
        wide, order = to_float64(Q), torch.cat([rivals, label], 1)
        _, covariance = margins_of_last(*permuted(wide[:, 0], wide, order.to(wide.device)))
        rounding = torch.finfo(Q.dtype).eps * (1 + 8 * wide.diagonal(0, 1, 2).sum(1, keepdim=True))
        jitter = torch.diag_embed(_JITTER * covariance.diagonal(0, 1, 2) + rounding)
        self.root, failed = torch.linalg.cholesky_ex(covariance + jitter)
        self.covariance = covariance * torch.where(failed == 0, 1.0, math.nan)[:, None, None]
        self.variances = not_negative(self.covariance.diagonal(0, 1, 2)).to(Q)

    def variance_of_mix(self, weights: Tensor) -> Tensor:
        row = to_float64(weights)[:, None]
        return not_negative(row @ self.covariance @ row.mT)[:, 0, 0].to(weights)

    def at_points(self, lead: Tensor, weights: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
        normals = mirrored_normals(self.root, pairs, lead.shape[1])
        total = (lead[:, None] + (normals @ self.root.mT).to(lead)).logsumexp(2)
        mixed = (to_float64(weights)[:, None] @ self.root)[:, 0] @ normals.T
        return total, mixed.to(lead)


def _noise(
    spread: Tensor | LowRank, label: Tensor, rivals: Tensor
) -> _IndependentNoise | _CorrelatedNoise:
    if isinstance(spread, LowRank):
        return _LowRankNoise(spread, label, rivals)
    return (_IndependentNoise if spread.dim() == 2 else _CorrelatedNoise)(spread, label, rivals)


def of_label(
    moments: LayerMoments, M: Tensor, spread: Tensor | LowRank, label: Tensor, pairs: int
) -> Tensor:
    """[rows], for M [rows, q] and its variances or covariances, on `pairs` pairs of points."""
    label, rivals = label_and_rivals(label, M.shape[1])
    lead = M.gather(1, rivals) - M.gather(1, label)
    noise = _noise(spread, label, rivals)
    alone = moments(lead, noise.variances, _SOFTPLUS)[0]  # the loss against each rival
    if M.shape[1] == 2:
        return alone[:, 0]
    danger = (alone + torch.finfo(M.dtype).eps ** 2).log() + (lead - _MASKED_LEAD).clamp(max=0)
    log_weights = danger.log_softmax(1)
    weights = log_weights.exp()
    mix = (weights * (lead - log_weights)).sum(1)
    closed_form = moments(mix, noise.variance_of_mix(weights), _SOFTPLUS)[0]
    total, mix_noise = noise.at_points(lead, weights, pairs)
    drawn = torch.stack([total, mix[:, None] + mix_noise])
    whole, part = torch.logaddexp(drawn, torch.zeros_like(drawn))
    return closed_form + (whole - part).mean(1)
