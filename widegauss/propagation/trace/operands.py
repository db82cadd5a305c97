"""What a rule takes, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from widegauss.propagation.trace.graph import Graph
from widegauss.propagation.trace.parameters import Elements, Parameter
from widegauss.propagation.trace.uses import ElementwiseUse, Use


@dataclass(frozen=True)
class Noisy:
    """The result of a rule.

    Attributes:
        mean: the result's mean. Autograd through it gives the operation's Jacobian.
        variance: each element's whole variance, which sets how far later activations are smoothed.
        new_variance: the part of `variance` that the Jacobian does not carry over from the
            operands. It is added to Q as independent noise in each element.
        uses: how the result depends on noisy parameters, for each example.

    Both variances broadcast to `mean`. None means zero.
    """

    mean: Tensor
    variance: Tensor | None
    new_variance: Tensor | None = None
    uses: Sequence[Use] = ()


class Operand:
    """A floating-point tensor, as a rule receives it.

    Attributes:
        mean: its mean, from which the result's mean is to be computed.
        variance: each element's variance.
        fixed: the mean as a constant of the Jacobian, from which variances are best computed.
        is_noisy: False if no noise has reached it, so that its variance is zero.
    """

    def __init__(self, graph: Graph, tensor: Tensor, variance: Tensor | None = None) -> None:
        self.graph, self.tensor, self._variance = graph, tensor, variance
        self.is_noisy = variance is not None

    @cached_property
    def mean(self) -> Tensor:
        return self.tensor

    @cached_property
    def fixed(self) -> Tensor:
        return self.graph.hold(self.tensor)

    @cached_property
    def variance(self) -> Tensor:
        if self._variance is None:
            return torch.zeros_like(self.tensor)
        return self.graph.hold(self._variance)

    @property
    def mean_in_use(self) -> Tensor:
        """`mean`, for a rule that records a `Use` of this operand if it is a `Weight`."""
        return self.mean

    def rearranged(self, function: Callable[[Tensor], Tensor]) -> "Operand":
        """The operand after a `function` that only moves, repeats or leaves out elements."""
        variance = None if self._variance is None else function(self._variance)
        return Operand(self.graph, function(self.tensor), variance)


class Weight(Elements, Operand):
    """A noisy parameter, or elements of one: a view, a selection, or the rows of an embedding."""

    def __init__(
        self, graph: Graph, tensor: Tensor, parameter: Parameter, selection: Tensor | None
    ) -> None:
        Operand.__init__(self, graph, tensor)
        Elements.__init__(self, tensor, parameter, selection)
        self.is_noisy = True

    @cached_property
    def mean(self) -> Tensor:
        return self.graph.add_source(self.fixed, None, [ElementwiseUse(self)])

    @cached_property
    def variance(self) -> Tensor:
        if self.graph.is_linear:
            return self.fixed.new_zeros(()).expand_as(self.tensor)
        return self.marginal_variance

    @property
    def mean_in_use(self) -> Tensor:
        return self.fixed

    def rearranged(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        return Weight(self.graph, function(self.tensor), self.parameter, function(self.index))


def means(tree: Any) -> Any:
    """`tree` with each operand replaced by its mean."""
    return tree_map_only(Operand, lambda operand: operand.mean, tree)


def has_noise(tree: Any) -> bool:
    return any(isinstance(leaf, Operand) and leaf.is_noisy for leaf in tree_leaves(tree))


def as_operands(*values: Any) -> list[Operand]:
    """`values`, with numbers and integer tensors made operands like the first operand there."""
    like = next(value for value in values if isinstance(value, Operand))
    dtype, device = like.tensor.dtype, like.tensor.device

    def converted(value: Any) -> Tensor:
        if isinstance(value, int | float):  # unlike a copy from the host, this does not wait
            return torch.full((), value, dtype=dtype, device=device)
        return torch.as_tensor(value, dtype=dtype, device=device)

    return [v if isinstance(v, Operand) else Operand(like.graph, converted(v)) for v in values]
