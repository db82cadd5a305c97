"""The expected losses of Gaussian outputs, for regression and for variational inference."""

import math

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import values_can_be_read
from widegauss.activations import Activation
from widegauss.formulas.linear import nan_if_negative
from widegauss.ops import arguments, softmax
from widegauss.ops.arguments import ArgumentChecker, Operand, rows_of, units
from widegauss.ops.low_rank import LowRank
from widegauss.ops.moments.layer import layer_moments_for

_SOFTPLUS = Activation("softplus")
_MASKED = -0.99e9  # a little above -1e9, which bfloat16 rounds up


def _outputs(M: Tensor, D: Operand | LowRank) -> tuple[ArgumentChecker, Tensor, Tensor | LowRank]:
    """M, and D with one batch dimension."""
    check = ArgumentChecker("M", M)
    outputs, M = units("M", M), check.tensor("M", M)
    if outputs < 1:
        raise ValueError(f"M has shape {tuple(M.shape)}, but there must be at least one output")
    if isinstance(D, LowRank):
        D = check.low_rank("D", D, M.shape)
        return check, M, LowRank(rows_of(D.factor, 2), rows_of(D.diagonal))
    D = check.tensor("D", D)
    if D.dim() <= M.dim():
        return check, M, rows_of(arguments.expanded(check.broadcastable("D", D, "M", M.shape), M))
    if D.shape != (*M.shape, outputs):
        raise ValueError(
            f"D has shape {tuple(D.shape)}, but M calls for {tuple(M.shape)}, "
            f"or {(*M.shape, outputs)} for a full covariance"
        )
    return check, M, rows_of(D, 2)


def _variances(spread: Tensor | LowRank) -> Tensor:
    if isinstance(spread, LowRank):
        return spread.variance
    return nan_if_negative(spread if spread.dim() == 2 else spread.diagonal(0, 1, 2))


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
    check, M, spread = _outputs(M, D)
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
    squared_error = (target.to(M.dtype) - M).square() + _variances(spread).reshape(M.shape)
    constant = torch.log(2 * math.pi * noise_var)
    if noise_var.dim() == 0:  # summing first saves two passes over the outputs
        return 0.5 * (M.shape[-1] * constant + squared_error.sum(-1) / noise_var)
    return 0.5 * (constant + squared_error / noise_var).sum(-1)


def _check_labels(target: Tensor, M: Tensor, ignore_index: int) -> None:
    classes = M.shape[-1]
    if target.shape != M.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but M calls for labels of shape "
            f"{tuple(M.shape[:-1])}, or floating-point probabilities of shape {tuple(M.shape)}"
        )
    if not (target.is_cpu and values_can_be_read(target)):  # a GPU is never waited for
        return
    labels = target.long()
    invalid = (labels != ignore_index) & (labels.clamp(0, classes - 1) != labels)
    if invalid.any():
        raise ValueError(
            f"target holds the label {labels[invalid][0]}, but with {classes} classes labels run "
            f"from 0 to {classes - 1}, or equal ignore_index, which is {ignore_index}"
        )


def _of_two_classes(
    M: Tensor, D: Tensor, labels: Tensor, ignore_index: int, use_kernels: bool
) -> Tensor:
    """The mean of the softplus of the rival's lead."""
    counted, difference = labels != ignore_index, M[:, 1] - M[:, 0]
    lead = torch.where(labels == 0, difference, torch.where(labels == 1, -difference, math.nan))
    lead, variance = (torch.where(counted, t, 0.0) for t in (lead, nan_if_negative(D).sum(1)))
    return layer_moments_for(use_kernels)(lead, variance, _SOFTPLUS)[0] * counted


def _of_labels(
    M: Tensor,
    spread: Tensor | LowRank,
    labels: Tensor,
    ignore_index: int,
    pairs: int,
    use_kernels: bool,
) -> Tensor:
    """The loss of each row. All arguments have one batch dimension."""
    if isinstance(spread, Tensor) and spread.dim() == 2:
        if M.shape[1] == 2:
            return _of_two_classes(M, spread, labels, ignore_index, use_kernels)
        return softmax.independent_cross_entropy(M, spread, labels, ignore_index, use_kernels)
    if M.shape[1] == 2:
        D = arguments.as_independent_pair(spread.dense() if isinstance(spread, LowRank) else spread)
        return _of_two_classes(M, D, labels, ignore_index, use_kernels)
    Q = arguments.covariance(spread)
    return softmax.correlated_cross_entropy(M, Q, labels, ignore_index, pairs, use_kernels)


def _behind_on_average(M: Tensor, label: Tensor, masked_below: float) -> Tensor:
    """How far the classes that are not masked lie below the label, [rows]."""
    live = masked_below < M
    return torch.where(live, M.gather(1, label[:, None]) - M, 0.0).sum(1) / live.sum(1).clamp(min=1)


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

    Variances, or two classes, take one integral. Other covariances take an average over fixed
    points, which is repeatable and is not a bound. docs/softmax.md gives the errors.

    Args:
        M: the logits' means, [..., q]. A class may be masked by -inf, `finfo.min` or -1e9.
        D: their variances, which broadcast to M, their covariance [..., q, q], or a `LowRank`.
        target: integer labels [...], or probabilities [..., q].
        label_smoothing: as in torch, but masked classes get no share.
        ignore_index: a row with this label has the loss 0.
        points: how many fixed points. Each is taken with its mirror image.
        use_kernels: False runs the reference implementation.

    Returns:
        [...], differentiable. A row whose D is not a covariance is NaN.
    """
    check, logits, spread = _outputs(M, D)
    _check_target(check, target)
    if M.shape[-1] < 2:
        raise ValueError(f"M has shape {tuple(M.shape)}, but there must be at least two classes")
    if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing!r}, but must be from 0 to 1")
    checks.integer("points", points, 2, 2**24)
    logits, is_soft = rows_of(logits), target.is_floating_point()
    if not is_soft:
        _check_labels(target, M, checks.integer("ignore_index", ignore_index, -(2**63)))
        labels = rows_of(target.long(), 0)
    elif target.shape == M.shape:
        # Counted from the likeliest class of the target, a small loss keeps its digits.
        shares, ignore_index = rows_of(target.to(logits.dtype)), -1
        labels = shares.argmax(1)
    else:
        raise ValueError(
            f"target has dtype {target.dtype} and shape {tuple(target.shape)}, but must be "
            f"probabilities of M's shape {tuple(M.shape)}, or labels of an integer dtype"
        )

    # Another class's loss is the label's, plus how far its mean lies below.
    with no_autocast(logits):
        loss = of_label = _of_labels(logits, spread, labels, ignore_index, points, use_kernels)
    if is_soft:
        behind = logits.gather(1, labels[:, None]) - logits
        behind = behind.where((shares != 0) | behind.isfinite(), 0.0)
        loss = shares.sum(1) * of_label + (shares * behind).sum(1)
    if label_smoothing:
        label = labels.clamp(0, M.shape[-1] - 1)
        behind = _behind_on_average(logits, label, max(_MASKED, torch.finfo(M.dtype).min))
        uniform = of_label + behind.masked_fill(labels == ignore_index, 0.0)
        loss = (1 - label_smoothing) * loss + label_smoothing * uniform
    return loss if M.dim() == 2 else loss.reshape(M.shape[:-1])
