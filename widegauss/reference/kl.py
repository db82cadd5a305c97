"""The KL divergence between two diagonal Gaussians."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from widegauss.reference import arguments
from widegauss.reference.arguments import Operand, float64_device


def _sum(terms: Tensor) -> Tensor:
    return terms.to(float64_device(terms.device)).sum(dtype=torch.float64)


def gaussian_kl(mean: Tensor, std: Operand, prior_mean: Operand, prior_std: Operand) -> Tensor:
    """The twin of `widegauss.gaussian_kl`."""
    mean, std, prior_mean, prior_std = arguments.kl_operands(mean, std, prior_mean, prior_std)
    excess = (std - prior_std) / prior_std
    log_ratio = torch.where(excess > -0.5, excess.clamp(min=-0.5).log1p(), (std / prior_std).log())
    of_stds = torch.where(prior_std < 0, math.nan, 0.5 * excess.square() + (excess - log_ratio))
    terms = 0.5 * ((mean - prior_mean) / prior_std).square() + of_stds
    return _sum(terms).to(mean.dtype).to(mean.device)


def total_gaussian_kl(
    means: Sequence[Tensor],
    log_std_ratios: Sequence[Tensor | None],
    prior_means: Sequence[Tensor],
    prior_stds: Sequence[Tensor],
) -> Tensor:
    """The twin of `widegauss.ops.kl.total_gaussian_kl`."""
    sums = []
    tensors = arguments.gaussian_tensors(means, log_std_ratios, prior_means, prior_stds)
    for mean, log_std_ratio, prior_mean, prior_std in tensors:
        inverse = torch.where(prior_std > 0, 1 / prior_std, math.nan)
        terms = 0.5 * ((mean - prior_mean) * inverse).square()
        if log_std_ratio is not None:
            terms = terms + (0.5 * (2 * log_std_ratio).expm1() - log_std_ratio)
        sums.append(_sum(terms))
    return torch.stack(sums).sum().to(mean.dtype).to(mean.device)
