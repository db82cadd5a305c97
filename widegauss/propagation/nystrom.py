"""Nyström's approximation of a covariance Q from its products with a few samples.

With a basis Ω of the samples and Y = Q Ω, the factor is F = Y (Ω^T Y)^(-1/2), and F F^T is never
above Q. What F leaves of a further sample has the covariance Q - F F^T. A sample of the basis can
serve too, against the factor of the others, as in the leave-one-out estimators of Epperly, Tropp
and Webber (XTrace, 2024).

Samples and factors are [B, q, columns].
"""

import torch
from torch import Tensor

from widegauss._utils.precision import to_float64
from widegauss.ops.low_rank import LowRank
from widegauss.propagation.check.base import mixtures

_LEAST_DIAGONAL = 64  # in eps of a variance, which keeps it clear of the factor's rounding


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def basis_of(samples: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis, and the float64 matrix that takes the samples to it.

    That matrix has no gradient, since no factor depends on which basis the span has.
    """
    wide = to_float64(samples)
    # A little noise completes the basis where the samples have a lower rank.
    generator = torch.Generator(wide.device).manual_seed(0)
    size = wide.detach().square().mean((1, 2), keepdim=True).sqrt()
    size = size.where(size > 0, 1.0) * torch.finfo(samples.dtype).eps ** 0.5
    wide = wide + size * wide.new_empty(wide.shape[1:]).normal_(generator=generator)
    upper = torch.linalg.qr(wide.detach(), mode="r").R
    upper = upper * upper.diagonal(0, 1, 2).sign()[..., None]
    mixing = torch.linalg.solve_triangular(upper, _identity(upper), upper=True)
    return (wide @ mixing).to(samples), mixing


class Nystrom:
    """From a `basis` and the `product` of Q with it. `size` [B] is about the trace of Q."""

    def __init__(self, basis: Tensor, product: Tensor, size: Tensor) -> None:
        limits = torch.finfo(product.dtype)
        core = to_float64(basis.mT @ product).nan_to_num(0, 0, 0)
        with torch.no_grad():  # the shift covers rounding, which also shows as asymmetry
            shift = (core - core.mT).norm(dim=(1, 2)) + limits.eps * to_float64(size).nan_to_num(0)
            least = torch.linalg.eigvalsh(core + core.mT)[:, 0]
            shift = (shift - least.clamp(max=0) + limits.tiny)[:, None, None]
        root, _ = torch.linalg.cholesky_ex((core + core.mT) / 2 + shift * _identity(core))
        self.whitening = torch.linalg.solve_triangular(root.mT, _identity(core), upper=True)
        self.factor = product @ self.whitening.to(product)
        self.dual = basis @ self.whitening.to(product)

    def left_out(self, samples: Tensor, mixing: Tensor) -> tuple[Tensor, Tensor]:
        """For each sample that made the basis: what the others' factor leaves of it, and the
        column by which that factor falls short of this one."""
        lost = self.whitening.mT @ mixing.mT
        lost = (lost / lost.norm(dim=1, keepdim=True)).to(samples)
        along = self.dual.mT @ samples
        along = along - lost * (lost * along).sum(1, keepdim=True)
        return samples - self.factor @ along, self.factor @ lost


def unexplained_squares(samples: Tensor, factor: Tensor, dual: Tensor) -> Tensor:
    """[B, q]: the sum of squares of what the `factor` of a `Nystrom` leaves of further samples."""
    return (samples - factor @ (dual.mT @ samples)).square().sum(2)


def with_variances(factor: Tensor, variance: Tensor) -> LowRank:
    """The covariance with this `variance`. A row of the factor that has more is scaled down.

    The diagonal is positive, as torch's `LowRankMultivariateNormal` requires.
    """
    limits = torch.finfo(factor.dtype)
    variance = variance.clamp(min=2 * limits.tiny)
    most, squares = (1 - _LEAST_DIAGONAL * limits.eps) * variance, factor.square().sum(2)
    scale = (most / squares.maximum(most)).sqrt()
    return LowRank(factor * scale[..., None], variance - squares.minimum(most))


def factored(Q: Tensor, rank: int) -> LowRank:
    """From a full Q, with its variances. Up to `rank` outputs, that is all of it."""
    variance, q = Q.diagonal(0, 1, 2), Q.shape[2]
    factor = Q[..., :rank]
    if Q.numel():
        basis = _identity(Q).expand_as(Q)
        if q > rank:  # first take out what the diagonal can hold, or the factor would smear it
            scale = variance.clamp(min=torch.finfo(Q.dtype).tiny).rsqrt()
            correlation = (scale[..., None] * Q * scale[:, None]).nan_to_num(0, 0, 0)
            Q = Q - (torch.linalg.eigvalsh(correlation)[:, :1].clamp(min=0) * variance).diag_embed()
            basis, _ = basis_of((Q @ mixtures(variance, rank)).nan_to_num(0, 0, 0))
        factor = Nystrom(basis, Q @ basis, variance.sum(1)).factor
    return with_variances(torch.nn.functional.pad(factor, (0, max(rank - q, 0))), variance)
