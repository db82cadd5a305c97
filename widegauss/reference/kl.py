"""The KL divergence between two diagonal Gaussians."""

import math

import torch
from torch import Tensor

from widegauss.reference import arguments
from widegauss.reference.arguments import Operand


def gaussian_kl(mean: Tensor, std: Operand, prior_mean: Operand, prior_std: Operand) -> Tensor:
    """The twin of `widegauss.gaussian_kl`."""
    mean, std, prior_mean, prior_std = arguments.kl_operands(mean, std, prior_mean, prior_std)
    excess = (std - prior_std) / prior_std
    log_ratio = torch.where(excess > -0.5, excess.clamp(min=-0.5).log1p(), (std / prior_std).log())
    of_stds = torch.where(prior_std < 0, math.nan, 0.5 * excess.square() + (excess - log_ratio))
    terms = 0.5 * ((mean - prior_mean) / prior_std).square() + of_stds
    return terms.sum(dtype=torch.float64).to(mean.dtype)
