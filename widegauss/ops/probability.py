"""The probability that a Gaussian output picks the wrong class."""

from typing import Any

import torch
from torch import Tensor

from widegauss import reference
from widegauss.ops._registration.dispatch import Function
from widegauss.ops._registration.slopes import define_with_slopes
from widegauss.ops.factored import LIBRARY_CLASSES, walk_with_library_factors
from widegauss.reference import arguments
from widegauss.reference.arguments import DEFAULT_POINTS, Seed
from widegauss.reference.lattice import steps_on


def _fake(M: Tensor, *_: Any) -> Tensor:
    return M.new_empty(M.shape[0])


def _define(name: str, twin: Function, log_correct: bool) -> Function:
    """One op for a full Q and one for a diagonal, behind one function."""

    def walk(
        ops: Any, M: Tensor, Q: Tensor, target: Tensor, seed: Tensor, points: int, slopes: bool
    ) -> Any:
        classes = M.shape[-1]
        steps = steps_on(M.device, points, max(classes - 2, 0))
        args = (M, Q, target, seed, steps, points, log_correct, slopes)
        if classes >= LIBRARY_CLASSES[M.device.type]:
            return walk_with_library_factors(ops, *args)
        return ops.error_probability.default(*args)

    def integrate(ops: Any, *args: Any, slopes: bool) -> Any:
        return ops.diagonal_error_probability.default(*args, log_correct, slopes)

    full = define_with_slopes(
        name,
        ["Tensor M", "Tensor Q", "Tensor target", "Tensor seed"],
        ["int points"],
        fake=_fake,
        twin=lambda M, Q, target, seed, points: twin(M, Q, target, points=points, seed=seed),
        kernel=walk,
    )
    diagonal = define_with_slopes(
        f"diagonal_{name}",
        ["Tensor M", "Tensor D", "Tensor target"],
        ["int points"],
        fake=_fake,
        twin=lambda M, D, target, points: twin(M, D, target, points=points),
        kernel=integrate,
        row_arguments=3,
    )

    def call(M: Tensor, Q: Tensor, target: Tensor, points: int, seed: Seed) -> Any:
        M, Q, labels = arguments.classification(M, Q, target, points)
        if Q.dim() == 2 and M.shape[1] > 2:
            flat = diagonal(M, Q, labels, points)
        else:  # two classes have a closed form, in the full op
            Q = Q if Q.dim() == 3 else torch.diag_embed(Q)
            flat = full(M, Q, labels, arguments.lattice_seed(seed, M), points)
        return flat if target.dim() == 1 else flat.reshape(target.shape)

    return call


_error_probability = _define("error_probability", reference.error_probability, False)
_log_correct_probability = _define(
    "log_correct_probability", reference.log_correct_probability, True
)


def error_probability(
    M: Tensor, Q: Tensor, target: Tensor, *, points: int = DEFAULT_POINTS, seed: Seed = None
) -> Tensor:
    """P(argmax F != target) for F ~ N(M, Q), with M [..., q]. A tie is an error.

    It is exact for two classes. For more, Q [..., q, q] gives an unbiased, smooth estimate on
    `points` lattice points, shifted at random for each example; `seed=None` draws from torch's
    global generator. A Q of M's shape holds the variances of independent outputs, and gives a
    quadrature on `points` nodes, with no seed and at a cost linear in q.

    Q may be singular. A label out of range raises in the CPU kernel, and gives NaN elsewhere.
    """
    error: Tensor = _error_probability(M, Q, target, points, seed)
    return error


def log_correct_probability(
    M: Tensor, Q: Tensor, target: Tensor, *, points: int = DEFAULT_POINTS, seed: Seed = None
) -> Tensor:
    """log(1 - `error_probability`), with a finite value and gradient far into the tail.

    On a wrong row the gradient by Q grows as 1 / Q², which leaves float32 below a Q of 1e-19.
    """
    log_correct: Tensor = _log_correct_probability(M, Q, target, points, seed)
    return log_correct
