"""Seeded inputs, and a forward and backward pass through any contender."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widegauss import ops
from widegauss._utils.precision import HALVES
from widegauss.bench import rivals

BATCH = 256
COMPILED = ("compiled", "tf32")  # the second lets a GPU round its products' factors
_SUM_ROUNDING = 2e-4
Step = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class Problem:
    """`output_moments`, or with `inputs`, `network_moments`."""

    width: int
    classes: int
    activation: str = "relu"
    inputs: int | None = None
    batch: int = BATCH
    scalar_std: bool = False  # std0 is one fixed number, as in the paper
    covariance: str = "full"
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    autocast: bool = False  # whether the forward pass runs under it, in bfloat16

    @property
    def op(self) -> str:
        return "output_moments" if self.inputs is None else "network_moments"

    def __str__(self) -> str:
        parts = [
            f"`{self.op}`",
            self.activation,
            f"width {self.width:,}",
            f"{self.classes} classes",
        ]
        parts += [] if self.inputs is None else [f"{self.inputs} inputs"]
        parts += [] if self.batch == BATCH else [f"batch {self.batch:,}"]
        parts += ["diagonal"] * (self.covariance == "diagonal") + ["autocast"] * self.autocast
        return ", ".join(parts + ["scalar `std0`"] * self.scalar_std)

    def _normal(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_()

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """The op's arguments. All but `x` and a scalar `std0` take gradients."""
        torch.manual_seed(0)

        def means(rows: int, columns: int, scale: float) -> Tensor:
            return self._normal(rows, columns).mul_(scale).requires_grad_()

        def gaussian(rows: int, columns: int, scale: float) -> list[Tensor]:
            mean = means(rows, columns, scale)
            spread = torch.empty_like(mean).uniform_(0.5 * scale, 1.5 * scale)
            return [mean, spread.requires_grad_()]

        second = gaussian(self.classes, self.width, self.width**-0.5)
        if self.inputs is None:
            return gaussian(self.batch, self.width, 1.0) + second
        x, scale = self._normal(self.batch, self.inputs), self.inputs**-0.5
        if self.scalar_std:
            return [x, means(self.width, self.inputs, scale), x.new_full((), scale), *second]
        return [x, *gaussian(self.width, self.inputs, scale), *second]

    @functools.cached_property
    def incoming(self) -> list[Tensor]:
        """The gradients of M and Q."""
        shape = (self.batch, self.classes)
        more = () if self.covariance == "diagonal" else (self.classes,)
        return [self._normal(*shape), self._normal(*shape, *more)]

    def function(self, contender: str) -> Callable[..., Any]:
        """The op as "fused", "eager", "broadcast", or one of `COMPILED`."""
        phi = self.activation
        if contender == "fused":
            return partial(getattr(ops, self.op), activation=phi, covariance=self.covariance)
        form = rivals.by_broadcast if contender == "broadcast" else rivals.by_pairs
        form = rivals.diagonal_only if self.covariance == "diagonal" else form
        eager = partial(getattr(rivals, self.op), activation=phi, covariance=form)
        return self._compiler(eager) if contender in COMPILED else eager

    @functools.cached_property
    def _compiler(self) -> Callable[..., Any]:
        torch.compiler.reset()  # or dynamo would stop compiling after eight shapes
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # "tf32" has them
        return partial(torch.compile, fullgraph=True, dynamic=False)

    def step(self, contender: str) -> Step:
        """Gives M, Q and the gradients."""
        function = self.function(contender)
        if self.autocast:
            function = torch.autocast(torch.device(self.device).type, torch.bfloat16)(function)
        step = both_ways(function, self.tensors, self.incoming)
        return with_tf32()(step) if contender == "tf32" else step

    def tolerance(self, contender: str) -> float:
        """How far the contender may be from the fused op: see `require_equal`."""
        if self.autocast or self.dtype in HALVES:
            return 0.05
        return 0.005 if contender == "tf32" else _SUM_ROUNDING


@contextmanager
def with_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def both_ways(function: Callable[..., Any], tensors: list[Tensor], incoming: list[Tensor]) -> Step:
    """Gives the results, and the gradients of those `tensors` that take one."""
    trained = [tensor for tensor in tensors if tensor.requires_grad]

    def run() -> list[Tensor]:
        results = function(*tensors)
        results = (results,) if isinstance(results, Tensor) else results
        return [*results, *torch.autograd.grad(results, trained, incoming)]

    return run


@torch.no_grad()
def require_equal(
    name: str,
    results: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: float = _SUM_ROUNDING,
) -> None:
    """By default to the rounding of a long sum, relative to each tensor's largest entry."""
    for i, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        error = torch.dist(found.to(wanted.dtype), wanted, torch.inf) / wanted.norm(torch.inf)
        if not error < tolerance:
            raise AssertionError(f"{name} differs from the fused op by {error:.1e} in result {i}")
