"""Seeded inputs, and a forward and backward pass through any contender."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import widegauss as wg
from bench import rivals

BATCH = 256
Step = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class Problem:
    """`output_moments`, or with `inputs`, `network_moments`. Float32 throughout."""

    width: int
    classes: int
    activation: str = "relu"
    inputs: int | None = None
    batch: int = BATCH
    scalar_std: bool = False  # std0 is one fixed number, as in the paper
    covariance: str = "full"
    device: str = "cpu"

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
        parts += ["diagonal"] * (self.covariance == "diagonal")
        return ", ".join(parts + ["scalar `std0`"] * self.scalar_std)

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """The op's arguments. All but `x` and a scalar `std0` take gradients."""
        torch.manual_seed(0)

        def gaussian(rows: int, columns: int, scale: float) -> list[Tensor]:
            mean = torch.empty(rows, columns, device=self.device).normal_(0, scale)
            spread = torch.empty_like(mean).uniform_(0.5 * scale, 1.5 * scale)
            return [mean.requires_grad_(), spread.requires_grad_()]

        layer = gaussian(self.classes, self.width, self.width**-0.5)
        if self.inputs is None:
            return gaussian(self.batch, self.width, 1.0) + layer
        mean0, std0 = gaussian(self.width, self.inputs, self.inputs**-0.5)
        if self.scalar_std:
            std0 = torch.tensor(self.inputs**-0.5, device=self.device)
        return [torch.randn(self.batch, self.inputs, device=self.device), mean0, std0, *layer]

    @functools.cached_property
    def incoming(self) -> list[Tensor]:
        grad_M = torch.randn(self.batch, self.classes, device=self.device)
        if self.covariance == "diagonal":
            return [grad_M, torch.randn_like(grad_M)]
        return [grad_M, torch.randn(*grad_M.shape, self.classes, device=self.device)]

    def step(self, contender: str) -> Step:
        """Gives M, Q and the gradients, by "fused", "eager", "compiled" or "broadcast"."""
        module, form = rivals, rivals.by_broadcast if contender == "broadcast" else rivals.by_pairs
        if contender == "fused":
            module, form = wg, self.covariance
        elif self.covariance == "diagonal":
            form = rivals.diagonal_only
        op = getattr(module, self.op)
        function = functools.partial(op, activation=self.activation, covariance=form)
        if contender == "compiled":
            torch.compiler.reset()  # or dynamo would stop compiling after eight shapes
            warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
            function = torch.compile(function, fullgraph=True, dynamic=False)
        return both_ways(function, self.tensors, self.incoming)


def both_ways(function: Callable[..., Any], tensors: list[Tensor], incoming: list[Tensor]) -> Step:
    """Gives the results, and the gradients of those `tensors` that take one."""
    trained = [tensor for tensor in tensors if tensor.requires_grad]

    def run() -> list[Tensor]:
        results = function(*tensors)
        results = (results,) if isinstance(results, Tensor) else results
        return [*results, *torch.autograd.grad(results, trained, incoming)]

    return run


@torch.no_grad()
def require_equal(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """To float32's rounding over a long sum, relative to each tensor's largest entry."""
    for i, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        error = torch.dist(ours, theirs, torch.inf) / theirs.norm(torch.inf)
        if not error < 2e-4:
            raise AssertionError(f"{name} differs from the fused op by {error:.1e} in result {i}")
