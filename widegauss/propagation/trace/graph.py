"""The autograd graph of one run of the model, with a tap at each source of noise.

The graph is differentiated in two ways. Going down, the variances are held fixed, and each tap
reports the gradient that reaches it. For the gradients of M and Q nothing is held fixed, and a tap
does nothing.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from widegauss.propagation.trace.parameters import Parameter
from widegauss.propagation.trace.uses import Use

Transpose = Callable[[Tensor, Tensor], Tensor]
_LAST_LAYER_TENSORS = 4  # so few may all be in the last layer, and then nothing goes down


class Tap(NamedTuple):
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


class Graph:
    """`differentiable` says whether M and Q need gradients, and `is_linear` that the model is
    linearised. `budget` is in bytes, for going down with `outputs` gradients at once.
    `has_tangents` says that the way down will itself be differentiated, by its start."""

    def __init__(
        self,
        differentiable: bool,
        budget: float,
        outputs: int = 1,
        is_linear: bool = False,
        has_tangents: bool = False,
    ) -> None:
        self.differentiable, self.budget, self.outputs = differentiable, budget, outputs
        self.is_linear, self.has_tangents = is_linear, has_tangents
        self.taps: list[Tap] = []
        self.use_counts: Counter[Parameter] = Counter()
        # Every tap depends on this, so asking for its gradient runs them all.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        # Takes a tap's number and its gradient. It is set only while going down.
        self.listener: Callable[[int, Tensor], None] | None = None
        self.sizes: list[int] = []  # in bytes, of the tensors that get a gradient
        self._saved_bytes = 0

    def hold(self, tensor: Tensor) -> Tensor:
        """`tensor`, as a constant for the way down."""
        if self.differentiable and tensor.requires_grad:
            return _Hold.apply(self, tensor)
        return tensor.detach()

    def with_slope(self, input: Tensor, result: Tensor, slope: Tensor) -> Tensor:
        """`result`, whose elementwise derivative by `input` is `slope` on the way down."""
        return self.with_transpose(input, result, torch.mul, slope)

    def with_transpose(
        self, input: Tensor, result: Tensor, transpose: Transpose, constant: Tensor
    ) -> Tensor:
        """`result`, which gives `input` the gradient `transpose(grad, constant)` going down."""
        return _WithTranspose.apply(self, transpose, input, result, constant)

    def count(self, nbytes: int, copies: int) -> None:
        """Notes a tensor that gets a gradient, and about how many like it autograd keeps.

        It raises `TooLarge` as soon as `peak_bytes` is sure to be.
        """
        self.sizes.append(nbytes)
        self._saved_bytes += copies * nbytes
        outputs = self.outputs if len(self.sizes) > _LAST_LAYER_TENSORS else 0
        if self._saved_bytes + 3 * outputs * nbytes > self.budget:
            raise TooLarge

    def tap(
        self,
        mean: Tensor,
        new_variance: Tensor | None,
        uses: Sequence[Use],
        input_name: str | None = None,
    ) -> Tensor:
        """`mean`, recorded as a place where noise enters."""
        self.count(mean.nbytes, copies=3)
        tapped = _Tap.apply(self, len(self.taps), mean, self.anchor)
        edge = get_gradient_edge(tapped)
        self.taps.append(Tap(new_variance, uses, input_name, mean.shape, mean.nbytes, edge))
        self.use_counts.update(use.weight.parameter for use in uses)
        return tapped

    def expect_unseen_use(self, parameter: Parameter) -> None:
        """A gradient may reach `parameter` past the taps, so no use of it is the only one."""
        self.use_counts[parameter] += 1

    def peak_bytes(self, rows: int, outputs: int) -> int:
        """An estimate of the memory for going down with this many `outputs`."""
        gradients, waiting, jacobians = [3 * size for size in (0, *self.sizes)], 0, [0]
        for tap in self.taps:
            tied = any(self.use_counts[use.weight.parameter] > 1 for use in tap.uses)
            waiting += tap.nbytes if tied else 0
            jacobians += [use.jacobian_bytes for use in tap.uses if tied or use.is_shared(rows)]
        loadings = max((12 * rows * each.noise.shared_size for each in self.use_counts), default=0)
        if self.differentiable:  # then autograd keeps them all
            for_each = sum(gradients) + 2 * rows * sum(jacobians)
        else:
            for_each = (sum if self.has_tangents else max)(gradients) + waiting + max(jacobians)
        return self._saved_bytes + outputs * (for_each + loadings)


class _Hold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, tensor: Tensor) -> Tensor:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, grad if ctx.graph.listener is None else None


class _WithTranspose(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        graph: Graph,
        transpose: Transpose,
        input: Tensor,
        result: Tensor,
        constant: Tensor,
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


class _Tap(torch.autograd.Function):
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
