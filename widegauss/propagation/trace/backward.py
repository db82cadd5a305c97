"""Going down: backward passes from M, which hand the gradient at each tap to the sums of Q.

All outputs go down together, under vmap, where the model's operations allow it.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.covariance.sums import Sums
from widegauss.propagation.trace.graph import Graph, NoClosedForm, TooLarge
from widegauss.propagation.trace.parameters import Parameter

DIAGONAL_OUTPUTS = 16  # go down at once, where Q is diagonal and so needs no pairs of them
SMALLER = "pass fewer examples, or smaller ones"
MANY_OUTPUTS = 'pass covariance="low_rank" or "diagonal", or pick fewer with `outputs`'
# Under vmap, torch's backward pass of these gives wrong numbers and no error.
_WRONG_UNDER_VMAP = ("Cdist", "Pdist")


class _OutsideVmap(torch.autograd.Function):
    """Under vmap, calls `function` with the whole tensor, its mapped dimension first."""

    @staticmethod
    def forward(tensor: Tensor, function: Callable[[Tensor], None]) -> None:
        """A gradient that is the same for every output does not depend on them, so it is zero."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, tensor: Tensor, function: Callable[[Tensor], None]) -> Any:
        function(tensor.movedim(dims[0], 0))
        return None, None


def _is_wrong_under_vmap(M: Tensor) -> bool:
    nodes, seen = [M.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if node.name().startswith(_WRONG_UNDER_VMAP):
                return True
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _reads_are_slow(M: Tensor) -> bool:
    return not M.is_cpu


@dataclass
class Descent:
    """The way down from M, which holds the `rows` of the call's outputs.

    `cut` takes stacked draws of the whole input to those of the part that went up. `advance`
    takes the work done, in rows times outputs. `peak` is the most bytes that a run took.
    """

    graph: Graph
    M: Tensor
    parameters: Sequence[Parameter]
    rows: slice
    cut: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    advance: Callable[[float], None]

    def __post_init__(self) -> None:
        self.peak = self.graph.peak_bytes(len(self.M), 0)
        self.can_vmap = not _is_wrong_under_vmap(self.M)
        self.is_summing = False  # an error while this is set is ours, and not the model's

    @property
    def has_noise(self) -> bool:
        return self.M.requires_grad and self.M.numel() > 0

    def gradients(
        self, grad_M: Tensor, inputs: Sequence[Any], create_graph: bool
    ) -> tuple[Tensor | None, ...]:
        """One backward pass. `graph.listener` must be set."""
        options = {"retain_graph": True, "allow_unused": True, "create_graph": create_graph}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops
            warnings.filterwarnings("ignore", ".*an autograd kernel was not registered")
            return torch.autograd.grad(self.M, inputs, grad_M, **options)

    def _backward(self, grad_M: Tensor) -> dict[int, Tensor]:
        """Runs every tap, and returns the gradients that reached `parameters`."""
        inputs = [self.graph.anchor, *(parameter.stand_in for parameter in self.parameters)]
        create_graph = self.graph.differentiable or self.graph.has_tangents
        _, *gradients = self.gradients(grad_M, inputs, create_graph)
        return {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}

    def _add(self, sums: Sums, number: int, gradients: Tensor) -> None:
        self.is_summing = True
        sums.add_tap(number, gradients)
        self.is_summing = False
        self.advance(sums.rows * sums.outputs / len(self.graph.taps))

    def _together(self, sums: Sums) -> dict[int, Tensor]:
        self.graph.listener = lambda number, grad: _OutsideVmap.apply(
            grad, partial(self._add, sums, number)
        )
        return torch.func.vmap(self._backward)(sums.start)

    def _in_turn(self, sums: Sums) -> dict[int, Tensor]:
        seen = defaultdict(list)
        self.graph.listener = lambda number, grad: seen[number].append(grad.to_dense())
        passes = [self._backward(grad_M) for grad_M in sums.start]
        for number in list(seen):
            self._add(sums, number, torch.stack(seen.pop(number)))
        return {i: torch.stack([each[i] for each in passes]) for i in passes[0]}

    def reserve(self, outputs: int, advice: str = SMALLER) -> None:
        """Raises `TooLarge` if a run with so many outputs is over the budget, and `MemoryError`
        if it cannot fit at all."""
        peak = self.graph.peak_bytes(len(self.M), outputs + 1)
        self.peak = max(self.peak, peak)
        if peak > self.graph.budget:
            raise TooLarge
        checks.fits_in_memory(
            f"the covariance of {outputs:,} outputs at once ({advice})", peak, self.M.device
        )

    def run(self, new_sums: Callable[[bool], Sums], guess: bool | None = None) -> list[Tensor]:
        """`new_sums` takes `Probe`'s `guess`. Several rows of M may raise `ExamplesMixed`."""
        guess = _reads_are_slow(self.M) if guess is None else guess
        sums = new_sums(guess)
        if not self.has_noise:
            return sums.finish({})
        try:
            unseen = self._together(sums) if self.can_vmap else self._in_turn(sums)
        except RuntimeError as error:
            if self.is_summing or isinstance(error, torch.OutOfMemoryError):
                raise
            if not self.can_vmap:
                raise NoClosedForm(f"the model's backward pass fails ({error})") from error
            self.can_vmap = False  # the backward pass of some operation does not run under it
            return self.run(new_sums, guess)
        finally:
            self.graph.listener = None
        if guess and sums.probe is not None and not sums.probe.guessed_right():
            return self.run(new_sums, False)
        return sums.finish({self.parameters[i]: gradient for i, gradient in unseen.items()})
