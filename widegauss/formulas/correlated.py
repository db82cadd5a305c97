"""Averages of the softmax of correlated logits, on the same points as csrc/math/correlated.h.

The noise at the points is a constant to autograd. Each average gains a term whose value is 0, and
whose gradient by the covariance is half the Hessian by the logits, as Price's theorem has it.

The work is in float64. `normals` is [dimensions, pairs]: a row for each column of the factor, and
then those that the classes share for their own noise.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from widegauss.formulas import tilts
from widegauss.formulas.covariance import Covariance
from widegauss.formulas.logits import checked_labels, checked_rows
from widegauss.formulas.tiles import Tiling, elements_in_a_tile, summed

_JITTER, _LEAST_PIVOT = 2.0**-11, 1e-30
_MASKED_NATS, _MASKED_DEVIATIONS = 1000, 40
_ABSENT = -1e300


def _centred_cholesky(M: Tensor, Q: Tensor, eps: float) -> Tensor:
    """As csrc/math/cholesky.h. The factor of a Q that is no covariance is NaN."""
    M, variance = (M - M.amax(1, keepdim=True)).detach(), Q.diagonal(0, 1, 2)
    weights = (M / 2).softmax(1)
    with_centre = (weights[:, None] @ Q)[:, 0]
    centre = (weights * with_centre).sum(1, keepdim=True)
    centred = Q - with_centre[:, None] + (centre - with_centre)[..., None]
    own, typical = centred.diagonal(0, 1, 2), (weights * variance).sum(1, keepdim=True)
    rounding = 2 * eps * (M.shape[1] + 4) * (variance + typical)
    jitter = (_JITTER * own).maximum(rounding) + _LEAST_PIVOT
    live = -_MASKED_NATS - _MASKED_DEVIATIONS * variance.amax(1, keepdim=True).sqrt() < M
    centred = centred * (live[:, None] & live[..., None]) + torch.diag_embed(jitter.where(live, 1))
    keys = torch.where(live, (weights * own).clamp(min=0), -1.0)
    order = keys.argsort(dim=1, descending=True, stable=True)
    rows = centred.take_along_dim(order[..., None], 1).take_along_dim(order[:, None], 2)
    root, failed = torch.linalg.cholesky_ex(rows.mT)
    root = root.take_along_dim(order.argsort(1)[..., None], 1) * live[..., None]
    return root * torch.where(failed == 0, 1.0, math.nan)[:, None, None]


class _Points(NamedTuple):
    """What the noise is made of. `places` numbers the pairs."""

    matrix: Tensor
    diagonal: Tensor
    root: Tensor
    normals: Tensor
    places: Tensor

    @staticmethod
    def of(M: Tensor, Q: Covariance, normals: Tensor, dtype: torch.dtype) -> "_Points":
        matrix = root = Q.matrix
        if Q.is_full:
            matrix = (matrix + matrix.mT) / 2
            root = _centred_cholesky(M, Q.matrix, torch.finfo(dtype).eps)
        places = torch.arange(normals.shape[1], device=M.device)
        return _Points(matrix, Q.diagonal, root, normals.to(M), places)

    def noise(self) -> Tensor:
        """[rows, points, q]"""
        (_, q, rank), (dimensions, pairs) = self.root.shape, self.normals.shape
        noise = self.normals[:rank, self.places].T @ self.root.mT
        if self.diagonal.shape[1]:
            classes, shared = torch.arange(q, device=noise.device), dimensions - rank
            columns = (self.places[:, None] + classes // shared) % pairs
            noise = noise + self.sigma() * self.normals[rank + classes % shared, columns]
        return torch.cat([noise, -noise], 1)

    def sigma(self) -> Tensor:
        """The classes' own deviations, [rows, 1, q]."""
        noisy = self.diagonal > 0
        return (self.diagonal.where(noisy, 1).sqrt() * noisy)[:, None]

    def of_tilt(self, direction: Tensor) -> Tensor:
        """Zeros, with the gradient of the noise that a tilt's fixed shift of the normals gives."""
        shift = direction @ self.root.detach() @ self.root.mT
        if self.diagonal.shape[1]:
            shift = shift + direction * self.sigma().detach() * self.sigma()
        return shift - shift.detach()

    def curvature(self, mean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The softmax p, and the change in the variance of each logit less their mix by p.

        That change is 0, and carries the gradient by the covariance. Second derivatives meet the
        noise's own gradient twice, so it is halved.
        """
        p = (mean + (noise + noise.detach()) / 2).softmax(2)
        Q = Covariance(self.matrix, self.diagonal)
        with_mix = Q.times(p) - Q.detach().times(p)
        variance = Q.variance()[:, None]
        of_mix = (p * with_mix).sum(2, keepdim=True)
        return p, variance - variance.detach() - 2 * with_mix + of_mix

    def mean(self, function: Callable[..., tuple[Tensor, ...]], *more: Tensor) -> list[Tensor]:
        """The means of `function(points, *more)`, which sums over some of the points."""
        pairs, size = len(self.places), max(1, 2 * self.root.shape[:2].numel())
        tiling = Tiling(
            lambda *operands: function(_Points(*operands[:5]), *operands[5:]),
            [None] * 4 + [-1] + [None] * len(more),
            pairs,
            max(2, elements_in_a_tile(self.root) // size),
        )
        return [total / (2 * pairs) for total in summed(tiling, *self, *more)]


def _weights(noise: Tensor, direction: Tensor, offset: Tensor) -> Tensor:
    """[rows, points, tilts]"""
    return (offset[:, None] - noise.detach() @ direction.mT).clamp(max=80).exp()


def _loss_terms(
    points: _Points, label: Tensor, direction: Tensor, offset: Tensor, mean: Tensor
) -> tuple[Tensor]:
    noise = points.noise()
    logits, at_label = mean + noise.detach(), label[:, None].expand(-1, noise.shape[1], 1)
    leads = (logits - logits.gather(2, at_label)).scatter(2, at_label, -math.inf)
    p, change = points.curvature(mean, noise + points.of_tilt(direction))
    loss = softplus(leads.logsumexp(2), threshold=40) + (p * change).sum(2) / 2
    return ((loss * _weights(noise, direction, offset)[..., 0]).sum(1),)


def _is_valid(Q: Covariance) -> Tensor:
    return ((Q.variance() if Q.is_full else Q.diagonal) >= 0).all(1)


def correlated_cross_entropy(
    M: Tensor, Q: Covariance, target: Tensor, ignore_index: int, normals: Tensor
) -> Tensor:
    """E[cross_entropy] of each row, in the dtype of M. A label out of range gives NaN."""
    label, counted, in_range = checked_labels(target, M.shape[1], ignore_index)
    mean, *spreads, poison = checked_rows(M, list(Q), counted, in_range & _is_valid(Q))
    hopeless = mean.gather(1, label)[:, 0] == -math.inf
    mean = mean.clamp(min=_ABSENT)
    wide = Covariance(*spreads)
    tilt = tilts.toward_errors(mean.detach(), wide.detach(), label)
    points = _Points.of(tilt.mean[:, 0], wide, normals, M.dtype)
    moved = tilt.mean + (mean - mean.detach())[:, None]
    (loss,) = points.mean(_loss_terms, label, tilt.direction, tilt.offset, moved)
    loss = torch.where(counted.to(loss.device), loss + torch.where(hopeless, math.inf, 0.0), 0.0)
    return (loss + poison).to(M.dtype).to(M.device)


def _softmax_terms(points: _Points, mean: Tensor, *tilt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    noise = points.noise()
    p, change = points.curvature(mean, noise)
    plain = (mean + noise.detach()).softmax(2)
    terms = plain + p * (change - (p * change).sum(2, keepdim=True)) / 2
    tilted = plain.detach()
    if tilt:
        direction, offset, moved = tilt
        powers, noisy = moved.softmax(2), noise.detach().softmax(2)
        own = powers.diagonal(0, 1, 2)[:, None] * noisy / (noisy @ powers.mT).clamp(min=1e-300)
        tilted = own * _weights(noise, direction, offset)
    return terms.sum(1), plain.detach().square().sum(1), tilted.sum(1)


def correlated_softmax(
    M: Tensor, Q: Covariance, tilted: bool, normals: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The means of p and of its square, and if `tilted` that of p on each class's own points.

    Only the first has a gradient. Unless `tilted`, the third has no columns.
    """
    valid = _is_valid(Q)
    mean, *spreads, poison = checked_rows(M, list(Q), torch.ones_like(valid), valid)
    wide = Covariance(*spreads)
    tilt = tilts.toward_each_class(mean.detach(), wide.detach()) if tilted else ()
    points = _Points.of(mean, wide, normals, M.dtype)
    plain, square, better = points.mean(_softmax_terms, mean[:, None], *tilt)
    poison = poison[:, None]
    better = (better + poison).detach()[:, : M.shape[1] if tilted else 0]
    results = (plain + poison, (square + poison).detach(), better)
    plain, square, better = (result.to(M.dtype).to(M.device) for result in results)
    return plain, square, better
