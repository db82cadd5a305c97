"""The expected losses of Gaussian outputs. The exact one is a line of plain torch."""

from torch import Tensor

from widegauss.ops.moments.layer import layer_moments
from widegauss.reference import losses
from widegauss.reference.arguments import Operand
from widegauss.reference.losses import expected_gaussian_nll

__all__ = ["expected_cross_entropy", "expected_gaussian_nll"]


def expected_cross_entropy(
    M: Tensor, D: Operand, target: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100
) -> Tensor:
    """E[cross_entropy(F, target)] for each row, for Gaussian logits F of mean M and variances D.

    M is [..., q]. D broadcasts to M, or is a full covariance [..., q, q]. `target` holds labels
    [...] or probabilities [..., q], and the options are torch's. An ignored row has the loss 0.

    It is exact for two classes, and with no variance. For more classes, log-sum-exp is taken pair
    by pair, each result counting as a Gaussian with its exact mean and variance. That draws
    nothing, and is not a bound; docs/ops.md gives its error against sampling.
    """
    return losses.cross_entropy(layer_moments, M, D, target, label_smoothing, ignore_index)
