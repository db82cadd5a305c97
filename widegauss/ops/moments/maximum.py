"""The moments of the largest of several Gaussians, or of their log-sum-exp, pair by pair.

max(a, b) = a + relu(b - a) and logsumexp(a, b) = a + softplus(b - a), so for two Gaussians the mean
and the variance are exact. The result is then treated as a Gaussian (Clark 1961), and paired again.
The variables lie along the first dimension.
"""

import operator

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.activations import Activation
from widegauss.ops.moments.layer import LayerMoments

ABSENT = -1e30  # the mean of a variable that never counts


def _even(mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """With one absent variable more, if their number is odd."""
    # A fixed number, since torch.compile takes minutes to halve a symbolic one again and again.
    if operator.index(mean.shape[0]) % 2 == 0:
        return mean, spread
    rest = (0, 0) * (mean.dim() - 1)
    variable_dims = spread.dim() - mean.dim() + 1
    return (
        functional.pad(mean, (*rest, 0, 1), value=ABSENT),
        functional.pad(spread, (*rest, *(0, 1) * variable_dims)),
    )


def _diagonal(covariance: Tensor) -> Tensor:
    return covariance.diagonal(dim1=0, dim2=1).movedim(-1, 0)


def _pair(
    moments: LayerMoments, ramp: Activation, a: Tensor, b: Tensor, gap_variance: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The result's mean, its slope by b, and the variance that a line in a and b leaves out."""
    a_leads = a > b
    high, low = torch.where(a_leads, a, b), torch.where(a_leads, b, a)  # then nothing cancels
    rise, variance, slope = moments(low - high, gap_variance, ramp)
    rest = (variance - slope.square() * gap_variance).clamp(min=0)
    return high + rise, torch.where(a_leads, slope, 1 - slope), rest


def of_independent(
    moments: LayerMoments, ramp: Activation, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and variance of the result, for `mean` and `variance` of shape [n, ...]."""
    while mean.shape[0] > 1:
        (a, b), (a_variance, b_variance) = (t.chunk(2) for t in _even(mean, variance))
        mean, share, rest = _pair(moments, ramp, a, b, a_variance + b_variance)
        variance = (1 - share).square() * a_variance + share.square() * b_variance + rest
    return mean[0], variance[0]


def of_correlated(
    moments: LayerMoments, ramp: Activation, mean: Tensor, covariance: Tensor
) -> tuple[Tensor, Tensor]:
    """The same, for a covariance of shape [n, n, ...]."""
    while mean.shape[0] > 1:
        mean, covariance = _even(mean, covariance)
        a_rows, b_rows = covariance.chunk(2)
        gap_variance = _diagonal(torch.sub(*(a_rows - b_rows).chunk(2, 1))).clamp(min=0)
        a, b = mean.chunk(2)
        mean, share, rest = _pair(moments, ramp, a, b, gap_variance)
        a_columns, b_columns = torch.lerp(a_rows, b_rows, share[:, None]).chunk(2, 1)
        own = torch.diag_embed(rest.movedim(0, -1), dim1=0, dim2=1)
        covariance = torch.lerp(a_columns, b_columns, share[None]) + own
    return mean[0], covariance[0, 0]
