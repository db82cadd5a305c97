"""The probability that a Gaussian output picks the wrong class."""

import functools
from typing import Any

import torch
from torch import Tensor

from widegauss import arguments, reference
from widegauss.arguments import DEFAULT_POINTS, Seed
from widegauss.dispatch import Function
from widegauss.lattice import lattice_steps
from widegauss.ops.registry import define_differentiable


@functools.cache  # never evicted: a captured CUDA graph holds the address
def _steps(points: int, classes: int, device: torch.device) -> Tensor:
    return torch.tensor(
        lattice_steps(points, max(classes - 2, 0)), dtype=torch.int64, device=device
    )


def _define(name: str, log_correct: bool) -> Function:
    def native_arguments(
        M: Tensor, Q: Tensor, target: Tensor, seed: Tensor, points: int
    ) -> tuple[Any, ...]:
        return M, Q, target, seed, _steps(points, M.shape[-1], M.device), points, log_correct

    def backward_kernel(ops: Any, by_result: Tensor, *args: Any) -> list[Tensor]:
        both = ops.error_probability_backward.default(by_result, *native_arguments(*args[:-1]))
        return [gradient for i, gradient in enumerate(both) if args[-1] >> i & 1]

    return define_differentiable(
        name,
        ["Tensor M", "Tensor Q", "Tensor target", "Tensor seed"],
        ["int points"],
        1,
        fake=lambda M, *_: M.new_empty(M.shape[0]),
        twin=lambda M, Q, target, seed, points: getattr(reference, name)(
            M, Q, target, points=points, seed=seed
        ),
        kernel=lambda ops, *args: ops.error_probability.default(*native_arguments(*args)),
        backward_kernel=backward_kernel,
    )


_error_probability = _define("error_probability", False)
_log_correct_probability = _define("log_correct_probability", True)


def error_probability(
    M: Tensor, Q: Tensor, target: Tensor, *, points: int = DEFAULT_POINTS, seed: Seed = None
) -> Tensor:
    """P(argmax F != target) for F ~ N(M, Q), with M [..., q] and Q [..., q, q]. A tie is an error.

    It is exact for two classes. For more it is an unbiased, smooth estimate on `points` lattice
    points, shifted at random for each example; `seed=None` draws from torch's global generator.
    Q may be singular. A label out of range raises in the CPU kernel, and gives NaN elsewhere.
    """
    flat: Tensor = _error_probability(*arguments.classification(M, Q, target, points, seed), points)
    return flat.reshape(target.shape)


def log_correct_probability(
    M: Tensor, Q: Tensor, target: Tensor, *, points: int = DEFAULT_POINTS, seed: Seed = None
) -> Tensor:
    """log(1 - `error_probability`), with a finite value and gradient far into the tail."""
    flat: Tensor = _log_correct_probability(
        *arguments.classification(M, Q, target, points, seed), points
    )
    return flat.reshape(target.shape)
