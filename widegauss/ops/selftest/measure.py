"""How far one call of an op is from its float64 reference, forward and backward."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error in any tensor, over that tensor's largest entry. NaN gives infinity.

    A 16-bit tensor is first forgiven the rounding of its own type.
    """
    worst = 0.0
    for value, exact in zip(found, expected, strict=True):
        if value.shape != exact.shape:
            return math.inf
        if exact.numel() == 0:
            continue
        exact = exact.detach()
        gap = (value.detach().cpu().double() - exact).abs()
        if value.element_size() == 2:
            limits = torch.finfo(value.dtype)
            gap = gap - 0.5 * limits.eps * exact.abs().clamp(min=limits.tiny)
        error = float(gap.max() / exact.abs().max().clamp(min=1e-300))
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


class Inputs:
    """Random tensors on the CPU, which leave torch's global generator alone."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=self.dtype, device="cpu")

    def gaussians(self, *shape: int) -> tuple[Tensor, Tensor]:
        """Means, and positive numbers that serve as variances or as standard deviations."""
        return self.normal(*shape), 0.1 + self.normal(*shape).abs()

    def layer(self, rows: int, units: int, outputs: int) -> tuple[Tensor, ...]:
        """The hidden units' means and variances, then the weights' means and deviations."""
        return *self.gaussians(rows, units), *self.gaussians(outputs, units)

    def classification(self, rows: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        root = self.normal(rows, classes, 2 * classes).double()
        Q = (root @ root.mT / (2 * classes)).to(self.dtype)
        target = torch.randint(classes, (rows,), generator=self.generator, device="cpu")
        return self.normal(rows, classes), Q, target


class Call:
    """An op's arguments, on the CPU.

    Each positional tensor of floats takes a gradient, unless its place is listed in `constant`.
    """

    def __init__(self, *args: Any, constant: Collection[int] = (), **options: Any) -> None:
        self.args, self.options = args, options
        self.leaves = [i for i, arg in enumerate(args) if _is_real(arg) and i not in constant]

    def error(self, op: Function, reference: Function, device: torch.device) -> float:
        """An op may take another kernel when no gradient is wanted, so it runs both ways."""
        placed = [arg.to(device) if isinstance(arg, Tensor) else arg for arg in self.args]
        exact, exact_gradients = self._run(reference, [_in_float64(arg) for arg in self.args])
        found, gradients = self._run(op, placed)
        with torch.no_grad():
            without_gradients = _listed(op(*placed, **self.options))
        return relative_error(
            [*found, *without_gradients, *gradients], [*exact, *exact, *exact_gradients]
        )

    def _run(self, function: Function, args: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        args = [a.detach().requires_grad_() if i in self.leaves else a for i, a in enumerate(args)]
        results = _listed(function(*args, **self.options))
        if not self.leaves:
            return results, []
        draw = Inputs(torch.float32, seed=1)
        incoming = [draw.normal(*result.shape).to(result) for result in results]
        return results, torch.autograd.grad(results, [args[i] for i in self.leaves], incoming)


def _is_real(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.is_floating_point()


def _in_float64(arg: Any) -> Any:
    if isinstance(arg, torch.dtype):
        return torch.float64
    return arg.double() if _is_real(arg) else arg


def _listed(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)
