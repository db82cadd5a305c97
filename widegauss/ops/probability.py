"""The probability that a Gaussian output picks the wrong class."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss import reference
from widegauss.ops._registration.dispatch import Function, wanted, with_gradient
from widegauss.ops._registration.registry import define, define_backward
from widegauss.reference import arguments
from widegauss.reference.arguments import DEFAULT_POINTS, Seed
from widegauss.reference.lattice import lattice_steps


@functools.cache  # never evicted: a captured CUDA graph holds the address
def _steps(points: int, classes: int, device: torch.device) -> Tensor:
    return torch.tensor(
        lattice_steps(points, max(classes - 2, 0)), dtype=torch.int64, device=device
    )


def _scaled(by_result: Tensor, slopes: Sequence[Tensor], needs: int) -> list[Tensor]:
    return [slopes[i] * by_result.reshape(-1, *[1] * (i + 1)) for i in wanted(needs)]


def _define(name: str, log_correct: bool) -> Function:
    """A row has one result, so the walk over the lattice that finds it can find its slopes too."""
    tensors, options = ["Tensor M", "Tensor Q", "Tensor target", "Tensor seed"], ["int points"]
    signature = f"({', '.join([*tensors, *options])})"

    def twin(M: Tensor, Q: Tensor, target: Tensor, seed: Tensor, points: int) -> Any:
        return getattr(reference, name)(M, Q, target, points=points, seed=seed)

    def twin_with_slopes(M: Tensor, Q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        result, pull_back = torch.func.vjp(lambda M, Q: twin(M, Q, *rest), M, Q)[:2]
        return result, *pull_back(torch.ones_like(result))

    def walk(ops: Any, M: Tensor, *args: Any, slopes: bool = True) -> tuple[Tensor, ...]:
        *rest, points = args
        steps = _steps(points, M.shape[-1], M.device)
        return tuple(ops.error_probability.default(M, *rest, steps, points, log_correct, slopes))

    by_walking = define_backward(
        name,
        tensors,
        options,
        1,
        twin=twin,
        kernel=lambda ops, by, *args: _scaled(by, walk(ops, *args[:-1])[1:], args[-1]),
    )

    def by_slopes(by: Sequence[Tensor], args: Sequence[Any], needs: int) -> Any:
        if torch.is_grad_enabled():  # for a second derivative, to which the slopes are constants
            return by_walking(by[:1], args[:-2], needs)
        return _scaled(by[0], args[-2:], needs)

    plain_op = define(
        name,
        f"{signature} -> Tensor",
        fake=lambda M, *_: M.new_empty(M.shape[0]),
        twin=twin,
        kernel=lambda *args: walk(*args, slopes=False)[0],
    )
    sloped_op = define(
        f"{name}_and_slopes",
        f"{signature} -> (Tensor, Tensor, Tensor)",
        fake=lambda M, Q, *_: (M.new_empty(M.shape[0]), M.new_empty(M.shape), M.new_empty(Q.shape)),
        twin=twin_with_slopes,
        kernel=walk,
    )
    plain = with_gradient(name, plain_op, len(tensors), by_walking)
    sloped = with_gradient(f"{name}_and_slopes", sloped_op, len(tensors), by_slopes, slopes=2)

    def call(M: Tensor, Q: Tensor, *rest: Any) -> Any:
        trains = torch.is_grad_enabled() and (M.requires_grad or Q.requires_grad)
        return sloped(M, Q, *rest)[0] if trains else plain(M, Q, *rest)

    return call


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
    return flat if target.dim() == 1 else flat.reshape(target.shape)


def log_correct_probability(
    M: Tensor, Q: Tensor, target: Tensor, *, points: int = DEFAULT_POINTS, seed: Seed = None
) -> Tensor:
    """log(1 - `error_probability`), with a finite value and gradient far into the tail."""
    flat: Tensor = _log_correct_probability(
        *arguments.classification(M, Q, target, points, seed), points
    )
    return flat if target.dim() == 1 else flat.reshape(target.shape)
