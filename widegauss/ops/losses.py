"""The expected losses of Gaussian outputs, for regression and for variational inference."""

import math

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import values_can_be_read
from widegauss.formulas.linear import nan_if_negative
from widegauss.ops import cross_entropy
from widegauss.ops.arguments import ArgumentChecker, Operand, rows_of, units
from widegauss.ops.low_rank import LowRank
from widegauss.ops.moments.layer import layer_moments_for
from widegauss.ops.moments.maximum import ABSENT


def _outputs(
    M: Tensor, D: Operand | LowRank
) -> tuple[ArgumentChecker, Tensor, Tensor, Tensor | LowRank]:
    """M, its variances, and D with one batch dimension."""
    check = ArgumentChecker("M", M)
    outputs, M = units("M", M), check.tensor("M", M)
    if outputs < 1:
        raise ValueError(f"M has shape {tuple(M.shape)}, but there must be at least one output")
    if isinstance(D, LowRank):
        D = check.low_rank("D", D, M.shape)
        return check, M, D.variance, LowRank(rows_of(D.factor, 2), rows_of(D.diagonal))
    D = check.tensor("D", D)
    if D.dim() <= M.dim():
        variance = nan_if_negative(check.broadcastable("D", D, "M", M.shape)).expand_as(M)
        return check, M, variance, rows_of(variance)
    if D.shape != (*M.shape, outputs):
        raise ValueError(
            f"D has shape {tuple(D.shape)}, but M calls for {tuple(M.shape)}, "
            f"or {(*M.shape, outputs)} for a full covariance"
        )
    return check, M, nan_if_negative(D.diagonal(dim1=-2, dim2=-1)), rows_of(D, 2)


def _check_target(check: ArgumentChecker, target: Tensor) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}, but must be a tensor")
    if target.is_complex():
        raise TypeError(f"target has dtype {target.dtype}, but must be real")
    check.same_device("target", target)


def expected_gaussian_nll(
    M: Tensor, D: Operand | LowRank, target: Tensor, noise_var: Operand
) -> Tensor:
    """E[-log N(target; F, noise_var)] for each row, exactly, for Gaussian outputs F.

    Args:
        M: the outputs' means, [..., q].
        D: their variances, which broadcast to M, their covariance [..., q, q], or a `LowRank`.
        target: [..., q], or [...] where q is 1.
        noise_var: a positive number, or a tensor that broadcasts to M.

    Returns:
        [...]: the sum over the q outputs, with the constant log(2 pi) / 2 of each.
    """
    check, M, variance, _ = _outputs(M, D)
    _check_target(check, target)
    if M.shape[-1] == 1 and target.shape == M.shape[:-1]:
        target = target[..., None]
    if target.shape != M.shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but must have M's {tuple(M.shape)}"
        )
    if isinstance(noise_var, int | float) and not 0 < noise_var < math.inf:
        raise ValueError(f"noise_var is {noise_var}, but must be positive and finite")
    noise_var = check.broadcastable("noise_var", noise_var, "M", M.shape)
    squared_error = (target.to(M.dtype) - M).square() + variance
    return 0.5 * (torch.log(2 * math.pi * noise_var) + squared_error / noise_var).sum(-1)


def _one_hot(target: Tensor, M: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels as probabilities, and which rows are ignored. A label out of range gives NaN."""
    classes = M.shape[-1]
    if target.shape != M.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but M calls for labels of shape "
            f"{tuple(M.shape[:-1])}, or floating-point probabilities of shape {tuple(M.shape)}"
        )
    labels = target.long()
    ignored = labels == checks.integer("ignore_index", ignore_index, -(2**63))
    invalid = ~ignored & ((labels < 0) | (labels >= classes))
    if labels.is_cpu and values_can_be_read(labels) and invalid.any():  # a GPU is never waited for
        raise ValueError(
            f"target holds the label {labels[invalid][0]}, but with {classes} classes labels run "
            f"from 0 to {classes - 1}, or equal ignore_index, which is {ignore_index}"
        )
    one_hot = labels[..., None] == torch.arange(classes, device=M.device)
    return one_hot.to(M.dtype).masked_fill(invalid[..., None], math.nan), ignored


def expected_cross_entropy(
    M: Tensor,
    D: Operand | LowRank,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    points: int = 256,
    use_kernels: bool = True,
) -> Tensor:
    """E[cross_entropy(F, target)] for each row, for Gaussian logits F.

    It is exact for two classes, and with no variance. For more classes it is an average over
    fixed, evenly spread points. That is smooth and repeatable, and is not a bound; docs/ops.md
    gives its error against sampling.

    Args:
        M: the logits' means, [..., q].
        D: their variances, which broadcast to M, their covariance [..., q, q], or a `LowRank`.
        target: integer labels [...], or probabilities [..., q].
        label_smoothing, ignore_index: as in torch. An ignored row has the loss 0.
        points: how many points. Time and memory grow as rows × points × q.
        use_kernels: False runs the reference implementation.

    Returns:
        [...], differentiable. A row whose D is not a covariance is NaN.
    """
    check, M, variance, spread = _outputs(M, D)
    _check_target(check, target)
    if M.shape[-1] < 2:
        raise ValueError(f"M has shape {tuple(M.shape)}, but there must be at least two classes")
    if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing!r}, but must be from 0 to 1")
    pairs = (checks.integer("points", points, 2, 2**24) + 1) // 2
    if not target.is_floating_point():
        probabilities, ignored = _one_hot(target, M, ignore_index)
    elif target.shape == M.shape:
        probabilities, ignored = target.to(M.dtype), None
    else:
        raise ValueError(
            f"target has dtype {target.dtype} and shape {tuple(target.shape)}, but must be "
            f"probabilities of M's shape {tuple(M.shape)}, or labels of an integer dtype"
        )
    probabilities = (1 - label_smoothing) * probabilities + label_smoothing / M.shape[-1]

    # Counted from the likeliest class of the target, a small loss keeps its digits.
    logits = torch.where(variance.isnan(), math.nan, M.clamp(min=ABSENT))
    label, q = probabilities.argmax(-1, keepdim=True), M.shape[-1]
    with no_autocast(M):
        total = cross_entropy.of_label(
            layer_moments_for(use_kernels), logits.reshape(-1, q), spread, label.reshape(-1), pairs
        )
    behind = logits.gather(-1, label) - logits
    loss = (probabilities * (total.reshape(label.shape) + behind)).sum(-1)
    return loss if ignored is None else loss.masked_fill(ignored, 0.0)
