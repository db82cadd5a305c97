"""The probability that a Gaussian output picks the wrong class, and the log of its complement.

Each has one op for a full covariance Q, and one for the variances D of independent outputs.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widegauss.formulas import diagonal, orthant
from widegauss.formulas.lattice import steps_on
from widegauss.formulas.tiny_noise import with_ordinary_noise
from widegauss.ops import arguments
from widegauss.ops._backward import define_with_slopes
from widegauss.ops._library import Function
from widegauss.ops.arguments import Seed
from widegauss.ops.factored import LIBRARY_CLASSES, walk_with_library_factors

DEFAULT_POINTS = 32  # with ten classes, a smaller error than that of 10,000 random draws


def _fake(M: Tensor, *_: Any) -> Tensor:
    return M.new_empty(M.shape[0])


def _is_for_a_library(M: Tensor) -> bool:
    return M.shape[-1] >= LIBRARY_CLASSES.get(M.device.type, math.inf)


def _full_ops(name: str, log_correct: bool) -> Function:
    def kernel(
        kernels: Any, M: Tensor, Q: Tensor, target: Tensor, seed: Tensor, points: int, slopes: bool
    ) -> Any:
        classes = M.shape[-1]
        steps = steps_on(M.device, points, max(classes - 2, 0))
        args = (M, Q, target, seed, steps, points, log_correct, slopes)
        if _is_for_a_library(M):
            return walk_with_library_factors(kernels, *args)
        return kernels.error_probability.default(*args)

    return define_with_slopes(
        f"{name}(Tensor M, Tensor Q, Tensor target, Tensor seed, int points) -> Tensor",
        reference=partial(orthant.error_probability, log_correct=log_correct),
        fake=_fake,
        kernel=kernel,
    )


def _diagonal_ops(name: str, log_correct: bool) -> Function:
    def kernel(
        kernels: Any, M: Tensor, D: Tensor, target: Tensor, points: int, slopes: bool
    ) -> Any:
        return kernels.diagonal_error_probability.default(M, D, target, points, log_correct, slopes)

    return define_with_slopes(
        f"{name}(Tensor M, Tensor D, Tensor target, int points) -> Tensor",
        reference=partial(diagonal.diagonal_error_probability, log_correct=log_correct),
        fake=_fake,
        kernel=kernel,
        batched=["M", "D", "target"],
    )


_error = _full_ops("error_probability", False)
_log_correct = _full_ops("log_correct_probability", True)
_diagonal_error = _diagonal_ops("diagonal_error_probability", False)
_diagonal_log_correct = _diagonal_ops("diagonal_log_correct_probability", True)


def _probability(
    M: Tensor,
    Q: Tensor,
    target: Tensor,
    points: int,
    seed: Seed,
    use_kernels: bool,
    log_correct: bool,
) -> Tensor:
    M, Q, labels = arguments.classification(M, Q, target, points)
    if log_correct and use_kernels and Q.dim() == 3 and _is_for_a_library(M):
        M, Q = with_ordinary_noise(M, Q)  # the kernel, which does so itself, never sees this Q
    if Q.dim() == 2 and M.shape[1] > 2:
        if use_kernels:
            flat = (_diagonal_log_correct if log_correct else _diagonal_error)(M, Q, labels, points)
        else:
            flat = diagonal.diagonal_error_probability(M, Q, labels, points, log_correct)
    else:  # two classes have a closed form, in the full op
        Q = Q if Q.dim() == 3 else torch.diag_embed(Q)
        args = (M, Q, labels, arguments.lattice_seed(seed, M), points)
        if use_kernels:
            flat = (_log_correct if log_correct else _error)(*args)
        else:
            flat = orthant.error_probability(*args, log_correct)
    return flat if target.dim() == 1 else flat.reshape(target.shape)


def error_probability(
    M: Tensor,
    Q: Tensor,
    target: Tensor,
    *,
    points: int = DEFAULT_POINTS,
    seed: Seed = None,
    use_kernels: bool = True,
) -> Tensor:
    """P(argmax F != target) for logits F ~ N(M, Q). A tie is an error.

    It is exact for two classes. For more, a full Q gives an unbiased, smooth estimate on a lattice
    that is shifted at random for each example. Variances give a quadrature, at a cost linear in q.

    Args:
        M: the logits' means, [..., q].
        Q: their covariance [..., q, q], which may be singular, or their variances [..., q].
        target: integer labels, [...]. One out of range raises in the CPU kernel, and gives NaN
            elsewhere.
        points: how many lattice points, or nodes of the quadrature.
        seed: fixes the lattice's shifts. None draws from torch's global generator.
        use_kernels: False runs the reference implementation.

    Returns:
        [...], differentiable in M and Q.
    """
    return _probability(M, Q, target, points, seed, use_kernels, False)


def log_correct_probability(
    M: Tensor,
    Q: Tensor,
    target: Tensor,
    *,
    points: int = DEFAULT_POINTS,
    seed: Seed = None,
    use_kernels: bool = True,
) -> Tensor:
    """log P(argmax F = target) for logits F ~ N(M, Q), finite far into the tail.

    Args:
        M: the logits' means, [..., q].
        Q: their covariance [..., q, q], or their variances [..., q].
        target: integer labels, [...].
        points, seed, use_kernels: as in `error_probability`.

    Returns:
        [...], differentiable in M and Q. On a wrong row the gradient by Q grows as 1 / Q². Where
        it would pass 1e36 in float32, it is shortened to that, and keeps its direction.
    """
    return _probability(M, Q, target, points, seed, use_kernels, True)
