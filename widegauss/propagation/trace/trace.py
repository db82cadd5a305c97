"""One forward pass on some rows of the batch, and backward passes from its result.

All outputs go backward together, under vmap, where the model's operations allow it.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.model.generators import OwnGenerators
from widegauss.propagation.model.model import Model, Tensors, flat
from widegauss.propagation.noise.forms import COMMON
from widegauss.propagation.trace.forward import Forward
from widegauss.propagation.trace.graph import Graph, Listener, NoClosedForm, TooLarge
from widegauss.propagation.trace.linearity import Linearity
from widegauss.propagation.trace.parameters import Parameter

FEWER_EXAMPLES = "pass fewer examples, or smaller ones"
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


def _no_generator(device: torch.device) -> torch.Generator:
    raise NoClosedForm("the model draws random numbers that no rule follows")


class Trace:
    """Runs the model under the rules, which fill `graph`. `mean` is M for these `rows`.

    `directions` are as in `Covariance`, and `advance` takes the work done, in rows times outputs.
    """

    def __init__(
        self,
        model: Model,
        rows: slice,
        graph: Graph,
        parameters: Sequence[Parameter],
        directions: Tensors,
        advance: Callable[[float], None],
        linearity: Linearity | None,
    ) -> None:
        self.rows, self.graph, self.advance = rows, graph, advance
        self.directions = {
            n: d[:, rows] if model.is_batched(n) else d for n, d in directions.items()
        }
        self.draws = len(directions.get(COMMON, ()))
        model = model.part(rows)
        exact = [model.means[name] for name in model.exact_parameters]
        weights = exact + [each.mean for each in parameters]
        forward = Forward(graph, parameters, weights, linearity, len(model.plain))
        given = {parameter.name: parameter.stand_in for parameter in parameters}
        for name in filter(model.noises.__contains__, model.function.inputs.tensors):
            mean = model.means[name].clone()
            given[name] = forward.noisy_input(name, mean, model.noises[name].own_variance(mean))
        generators = OwnGenerators(_no_generator) if model.function.dropout else None
        M = forward.records.operand(model(given, generators, forward)[0]).mean
        self.mean, self.parameters = flat(M), forward.parameters  # with the dropout masks
        self.may_jump = forward.may_jump
        self.is_direct = [source.edge.node for source in graph.sources] == [M.grad_fn]
        self.has_noise = M.requires_grad and M.numel() > 0
        self.can_vmap = not _is_wrong_under_vmap(M)
        self.peak = graph.peak_bytes(len(M), 0)  # the most bytes that a pass has taken

    def of(self, mean: Tensor, rows: slice) -> Self:
        """The same trace, for a part or a view of its mean."""
        new = copy.copy(self)
        new.mean, new.rows = mean, rows
        return new

    def examples(self) -> list[Self]:
        numbered = enumerate(self.mean.split(1), self.rows.start or 0)
        return [self.of(mean, slice(row, row + 1)) for row, mean in numbered]

    def directions_of(self, name: str | None, like: Tensor, shape: Sequence[int]) -> Tensor:
        """[draws, *shape]. Noise that belongs to the remainder has no draws."""
        return self.directions[name] if name in self.directions else like.new_empty(0, *shape)

    def reserve(self, outputs: int, advice: str = FEWER_EXAMPLES) -> None:
        """Raises `TooLarge` if a pass with so many outputs is over the budget, and `MemoryError`
        if it cannot fit at all."""
        peak = self.graph.peak_bytes(len(self.mean), outputs + 1)
        self.peak = max(self.peak, peak)
        if peak > self.graph.budget:
            raise TooLarge
        what = f"the covariance of {outputs:,} outputs at once ({advice})"
        checks.fits_in_memory(what, peak, self.mean.device)

    def gradients(
        self, grad_M: Tensor, inputs: Sequence[Any], create_graph: bool
    ) -> tuple[Tensor | None, ...]:
        """One backward pass. The graph must be `listening`."""
        options = {"retain_graph": True, "allow_unused": True, "create_graph": create_graph}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops
            warnings.filterwarnings("ignore", ".*an autograd kernel was not registered")
            return torch.autograd.grad(self.mean, inputs, grad_M, **options)

    def backward(self, start: Tensor, listener: Listener) -> dict[Parameter, Tensor]:
        """Gives `listener` each source's gradients, one for each row of `start` [outputs, rows, q].

        It returns those that reached parameters by a way that no rule saw.
        """
        if not self.has_noise:
            return {}
        is_listening = False  # an error while this is set is ours, and not the model's

        def listen(number: int, gradients: Tensor) -> None:
            nonlocal is_listening
            is_listening = True
            listener(number, gradients)
            is_listening = False

        try:
            unseen = (self._under_vmap if self.can_vmap else self._in_turn)(start, listen)
        except RuntimeError as error:
            if is_listening or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NoClosedForm(f"the model's backward pass fails ({error})") from error
        return {self.parameters[i]: gradient for i, gradient in unseen.items()}

    def _one_pass(self, grad_M: Tensor) -> dict[int, Tensor]:
        inputs = [self.graph.anchor, *(parameter.stand_in for parameter in self.parameters)]
        create_graph = self.graph.differentiable or self.graph.has_tangents
        _, *gradients = self.gradients(grad_M, inputs, create_graph)
        return {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}

    def _under_vmap(self, start: Tensor, listener: Listener) -> dict[int, Tensor]:
        with self.graph.listening(lambda n, grad: _OutsideVmap.apply(grad, partial(listener, n))):
            return torch.func.vmap(self._one_pass)(start)

    def _in_turn(self, start: Tensor, listener: Listener) -> dict[int, Tensor]:
        seen = defaultdict(list)
        with self.graph.listening(lambda number, grad: seen[number].append(grad.to_dense())):
            passes = [self._one_pass(grad_M) for grad_M in start]
        for number in list(seen):
            listener(number, torch.stack(seen.pop(number)))
        return {i: torch.stack([each[i] for each in passes]) for i in passes[0]}
