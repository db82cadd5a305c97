"""Going down: backward passes from M, which hand the gradient at each tap to the sums of Q.

All outputs go down together, under vmap, where the model's operations allow it.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widegauss.propagation.graph import Graph, NoClosedForm
from widegauss.propagation.parameters import Parameter
from widegauss.propagation.sums import Sums

DIAGONAL_OUTPUTS = 16  # go down at once, where Q is diagonal and so needs no pairs of them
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


class _Descent:
    """The backward passes from M. Each returns the gradients that reached `parameters`."""

    def __init__(self, graph: Graph, M: Tensor, parameters: Sequence[Parameter]) -> None:
        self.graph, self.M, self.parameters = graph, M, parameters
        self.can_vmap = not _is_wrong_under_vmap(M)
        self.is_summing = False  # an error while this is set is ours, and not the model's

    def _backward(self, grad_M: Tensor) -> dict[int, Tensor]:
        inputs = [self.graph.anchor, *(parameter.stand_in for parameter in self.parameters)]
        options = {"retain_graph": True, "allow_unused": True}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops
            warnings.filterwarnings("ignore", ".*an autograd kernel was not registered")
            _, *gradients = torch.autograd.grad(
                self.M, inputs, grad_M, create_graph=self.graph.differentiable, **options
            )
        return {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}

    def _add(self, sums: Sums, number: int, gradients: Tensor) -> None:
        self.is_summing = True
        sums.add_tap(self.graph.taps[number], gradients)
        self.is_summing = False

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

    def run(self, new_sums: Callable[[bool], Sums], guess: bool) -> list[Tensor]:
        sums = new_sums(guess)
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


def covariance(
    graph: Graph, parameters: Sequence[Parameter], diagonal: bool, draws: int, M: Tensor
) -> list[Tensor]:
    """The last three fields of a `ClosedForm`. Several rows of M may raise `ExamplesMixed`."""
    rows, q = M.shape
    if not M.requires_grad or M.numel() == 0:
        shape = (rows, q) if diagonal else (rows, q, q)
        return [M.new_zeros(shape), M.new_zeros(shape), M.new_zeros(rows, q, draws)]
    outputs, descent = torch.arange(q, device=M.device), _Descent(graph, M, parameters)
    parts = []
    for chosen in outputs.split(DIAGONAL_OUTPUTS if diagonal else q):
        start = (chosen[:, None, None] == outputs).to(M.dtype).expand(-1, rows, -1)
        parts.append(descent.run(partial(Sums, graph, start, diagonal, draws), _reads_are_slow(M)))
    return [torch.cat(each, 1) for each in zip(*parts, strict=True)]
