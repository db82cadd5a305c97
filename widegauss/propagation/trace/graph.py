"""The autograd graph of one run of the model, with a node at each source of noise.

It is differentiated in two ways. While it is `listening`, for the Jacobians of Q, the variances are
held fixed and each source reports the gradient that reaches it. For the gradients of M and Q
nothing is held fixed, and a source does nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from widegauss.propagation.trace.parameters import Parameter
from widegauss.propagation.trace.uses import Use

Transpose = Callable[[Tensor, Tensor], Tensor]
Listener = Callable[[int, Tensor], None]  # takes a source's number and its gradient
# About how many tensors of a source's size autograd saves, and holds for each of its gradients.
_SAVED_COPIES, _GRADIENT_COPIES = 3, 3
_LAST_LAYER_TENSORS = 4  # so few may all be in the last layer, which needs no backward pass


class Source(NamedTuple):
    """The noise that enters at one tensor."""

    new_variance: Tensor | None  # independent in each element
    uses: Sequence[Use]  # of noisy parameters, whose one draw may reach many elements
    input_name: str | None  # if the tensor is an input, whose noise `new_variance` is
    shape: torch.Size
    nbytes: int
    edge: GradientEdge


class NoClosedForm(Exception):
    """Only draws can answer for this model. The message says why."""


class TooLarge(Exception):
    """The batch takes more memory than the budget allows."""


@dataclass(eq=False)
class Graph:
    differentiable: bool  # whether M and Q need gradients
    budget: float  # in bytes
    outputs: int = 1  # how many gradients go backward at once
    is_linear: bool = False  # whether the model is linearised
    has_tangents: bool = False  # whether a backward pass will be differentiated, by its start

    def __post_init__(self) -> None:
        self.sources: list[Source] = []
        self.use_counts: Counter[Parameter] = Counter()
        # Every source depends on this, so asking for its gradient runs them all.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.listener: Listener | None = None
        self.sizes: list[int] = []  # in bytes, of the tensors that get a gradient
        self._saved_bytes = 0

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listener = listener
        try:
            yield
        finally:
            self.listener = None

    def hold(self, tensor: Tensor) -> Tensor:
        """`tensor`, as a constant of the Jacobians."""
        if self.differentiable and tensor.requires_grad:
            return _WithTranspose.apply(self, lambda *_: None, None, tensor, None)
        return tensor.detach()

    def with_slope(self, input: Tensor, result: Tensor, slope: Tensor) -> Tensor:
        """`result`, whose elementwise derivative by `input` is `slope` in the Jacobians."""
        return self.with_transpose(input, result, torch.mul, slope)

    def with_transpose(
        self, input: Tensor, result: Tensor, transpose: Transpose, constant: Tensor
    ) -> Tensor:
        """`result`, whose Jacobian gives `input` the gradient `transpose(grad, constant)`."""
        return _WithTranspose.apply(self, transpose, input, result, constant)

    def count(self, nbytes: int, copies: int) -> None:
        """Notes a tensor that gets a gradient, and about how many like it autograd keeps.

        It raises `TooLarge` as soon as `peak_bytes` is sure to be.
        """
        self.sizes.append(nbytes)
        self._saved_bytes += copies * nbytes
        outputs = self.outputs if len(self.sizes) > _LAST_LAYER_TENSORS else 0
        if self._saved_bytes + _GRADIENT_COPIES * outputs * nbytes > self.budget:
            raise TooLarge

    def add_source(
        self,
        mean: Tensor,
        new_variance: Tensor | None,
        uses: Sequence[Use],
        input_name: str | None = None,
    ) -> Tensor:
        """`mean`, recorded as a place where noise enters."""
        self.count(mean.nbytes, _SAVED_COPIES)
        marked = _Source.apply(self, len(self.sources), mean, self.anchor)
        edge = get_gradient_edge(marked)
        self.sources.append(Source(new_variance, uses, input_name, mean.shape, mean.nbytes, edge))
        self.use_counts.update(use.weight.parameter for use in uses)
        return marked

    def expect_unseen_use(self, parameter: Parameter) -> None:
        """A gradient may reach `parameter` past the sources, so no use of it is the only one."""
        self.use_counts[parameter] += 1

    def peak_bytes(self, rows: int, outputs: int) -> int:
        """An estimate of the memory for a backward pass with this many `outputs`."""
        gradients = [_GRADIENT_COPIES * size for size in (0, *self.sizes)]
        waiting, jacobians = 0, [0]
        for source in self.sources:
            tied = any(self.use_counts[use.weight.parameter] > 1 for use in source.uses)
            waiting += source.nbytes if tied else 0
            jacobians += [
                use.jacobian_bytes for use in source.uses if tied or use.has_many_positions(rows)
            ]
        common = max((parameter.noise.common_size for parameter in self.use_counts), default=0)
        loadings = _GRADIENT_COPIES * rows * common * torch.float32.itemsize
        if self.differentiable:  # then autograd keeps them all
            for_each = sum(gradients) + 2 * rows * sum(jacobians)
        else:
            for_each = (sum if self.has_tangents else max)(gradients) + waiting + max(jacobians)
        return self._saved_bytes + outputs * (for_each + loadings)


class _WithTranspose(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Graph, transpose: Transpose, input: Any, result: Tensor, constant: Any
    ) -> Tensor:
        ctx.graph, ctx.transpose = graph, transpose
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(constant)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or ctx.graph.listener is None:
            return None, None, None, grad, None
        return None, None, ctx.transpose(grad, ctx.saved_tensors[0]), None, None


class _Source(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, number: int, mean: Tensor, anchor: Tensor) -> Tensor:
        ctx.graph, ctx.number = graph, number
        ctx.set_materialize_grads(False)
        return mean.detach()  # not `mean` itself, or the model could not write to it

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None and ctx.graph.listener is not None:
            ctx.graph.listener(ctx.number, grad)
        return None, None, grad, None
