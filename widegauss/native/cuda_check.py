"""Compares a library's ops with the float64 reference, which runs on the CPU.

The ops are called as the library registers them, with no autograd and no choice of back end, so
the loader can try a library before anything else uses it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from widegauss import reference
from widegauss.activations import ACTIVATIONS, Activation, resolve
from widegauss.ops._registration.dispatch import wanted
from widegauss.reference.lattice import lattice_steps

TOLERANCE = 5e-5  # of `relative_error`, in float32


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

    def classification(self, rows: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        root = self.normal(rows, classes, 2 * classes).double()
        Q = (root @ root.mT / (2 * classes)).to(self.dtype)
        target = torch.randint(classes, (rows,), generator=self.generator, device="cpu")
        return self.normal(rows, classes), Q, target


@dataclass
class Comparison:
    """Each method runs one op, forward and backward, on CPU tensors moved by `place`.

    It returns the `relative_error`. Bit i of `needs` asks for the gradient of tensor i.
    """

    ops: Any
    place: Callable[[Tensor], Tensor]

    def _call(self, name: str, *args: Any) -> list[Tensor]:
        placed = [self.place(arg) if isinstance(arg, Tensor) else arg for arg in args]
        found = getattr(self.ops, name)(*placed)
        return [found] if isinstance(found, Tensor) else list(found)

    def _both_ways(
        self,
        name: str,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        twin: Callable[..., Any],
        needs: int,
    ) -> float:
        leaves = [t.detach().double().requires_grad_() for t in tensors]
        exact = twin(*leaves)
        exact = [exact] if isinstance(exact, Tensor) else list(exact)
        draw = Inputs(tensors[-1].dtype, seed=1)
        incoming = [draw.normal(*result.shape) for result in exact]
        chosen = [leaves[i] for i in wanted(needs)]
        gradients = torch.autograd.grad(exact, chosen, [by.double() for by in incoming])
        found = self._call(name, *tensors, *options)
        found += self._call(f"{name}_backward", *incoming, *tensors, *options, needs)
        return relative_error(found, [*exact, *gradients])

    def activation_moments(
        self, hidden: Sequence[Tensor], phi: Activation, central: bool = False, needs: int = 3
    ) -> float:
        return self._both_ways(
            "activation_moments",
            hidden,
            (phi.kind, phi.parameter, central),
            lambda *t: reference.activation_moments(*t, activation=phi, central=central),
            needs,
        )

    def output_moments(
        self, layer: Sequence[Tensor], phi: Activation, diagonal: bool = False, needs: int = 15
    ) -> float:
        covariance = "diagonal" if diagonal else "full"
        return self._both_ways(
            "output_moments",
            layer,
            (phi.kind, phi.parameter, diagonal),
            lambda *t: reference.output_moments(*t, activation=phi, covariance=covariance),
            needs,
        )

    def error_probability(
        self, problem: Sequence[Tensor], points: int, log_correct: bool = False
    ) -> float:
        M, Q, target = problem
        seed = torch.tensor(-(2**40) - 3)
        steps = torch.tensor(lattice_steps(points, M.shape[1] - 2), dtype=torch.int64)
        twin = reference.log_correct_probability if log_correct else reference.error_probability
        leaves = [t.detach().double().requires_grad_() for t in (M, Q)]
        exact = twin(leaves[0], leaves[1], target, points=points, seed=seed)
        args = (M, Q, target, seed, steps, points, log_correct)
        found = [t for on in (False, True) for t in self._call("error_probability", *args, on)]
        return relative_error(found, [exact, exact, *torch.autograd.grad(exact.sum(), leaves)])

    def gaussian_kl(self, operands: Sequence[Tensor], needs: int = 15) -> float:
        return self._both_ways("gaussian_kl", operands, (), reference.gaussian_kl, needs)

    def standard_normal(self, rows: int, count: int, units: int, dtype: torch.dtype) -> float:
        draws = (torch.tensor(2**40 + 5), [1, 2**32 - rows, 7, 8], rows, count, units)
        return relative_error(
            self._call("standard_normal", *draws, dtype),
            [reference.standard_normal(*draws, torch.float64)],
        )

    def conditional_moments(self, layer: Sequence[Tensor], phi: Activation, count: int) -> float:
        draws = (torch.tensor(2**40 + 5), [2, 11, 3, 4], count)
        mean, var, weight_mean, weight_std = (t.double() for t in layer)
        return relative_error(
            self._call("conditional_moments", *layer, *draws, phi.kind, phi.parameter),
            reference.conditional_moments(mean, var, weight_mean, weight_std, *draws, phi),
        )


def errors(compare: Comparison) -> dict[str, float]:
    """The error of each op, on small inputs that reach every kernel in both precisions."""
    found: dict[str, float] = {}

    def record(name: str, *args: Any) -> None:
        found[name] = max(found.get(name, 0.0), getattr(compare, name)(*args))

    for dtype in (torch.float32, torch.float64):
        draw = Inputs(dtype)
        hidden, relu = draw.gaussians(5, 301), resolve("relu")
        for name in ACTIVATIONS:
            record("activation_moments", hidden, resolve(name))
        for q in (2, 4, 10, 16, 19):
            record("output_moments", (*hidden, *draw.gaussians(q, 301)), relu)
        for q in (2, 10):
            record("error_probability", draw.classification(3, q), 40)
            record("conditional_moments", (*hidden, *draw.gaussians(q, 301)), relu, 6)
        record("gaussian_kl", (*hidden, *draw.gaussians(5, 301)))
        record("standard_normal", 3, 6, 77, dtype)
    for dtype in (torch.float16, torch.bfloat16):
        draw = Inputs(torch.float32)
        narrow = [t.to(dtype) for t in draw.gaussians(5, 301)]
        record("output_moments", (*narrow, *draw.gaussians(3, 301)), relu)
    return found
