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
        least = torch.finfo(lead.dtype).eps  # at 0, the root has no derivative
        own_sigma, sigma = (self.own + least).sqrt(), (self.others + least).sqrt()
        normals = mirrored_normals(lead, pairs, lead.shape[1] + 1)
        own_noise, normals = own_sigma * normals[:, 0], normals[:, 1:]
        total = torch.addcmul(lead[:, None], sigma[:, None], normals).logsumexp(2)
        mixed = (to_float64(weights * sigma) @ to_float64(normals).T).to(lead)
        return total - own_noise, mixed - own_noise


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


def of_label(moments: LayerMoments, M: Tensor, spread: Tensor, label: Tensor, pairs: int) -> Tensor:
    """[rows], for M [rows, q] and its variances or covariances, on `pairs` pairs of points."""
    label, rivals = label_and_rivals(label, M.shape[1])
    lead = M.gather(1, rivals) - M.gather(1, label)
    noise = (_IndependentNoise if spread.dim() == 2 else _CorrelatedNoise)(spread, label, rivals)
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
