"""What a rule takes, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from widegauss.propagation.graph import Graph
from widegauss.propagation.trees import leaves, mapped
from widegauss.propagation.uses import ElementwiseUse, Use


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


class Parameter:
    """A tensor of independent noisy weights. `variance` broadcasts to `mean`, which is contiguous
    and has its storage to itself."""

    def __init__(self, name: str, mean: Tensor, variance: Tensor) -> None:
        self.name, self.mean, self.variance = name, mean, variance.expand_as(mean)
        # What the model is given. A gradient reaches it only by a way that no rule has seen.
        tracked = mean if mean.requires_grad else mean.detach().requires_grad_()
        self.stand_in = tracked.view_as(mean)

    @cached_property
    def index(self) -> Tensor:
        """Each element's place in the flattened parameter."""
        return torch.arange(self.mean.numel(), device=self.mean.device).view_as(self.mean)


class Weight(Operand):
    """A noisy parameter, or elements of one: a view, a selection, or the rows of an embedding.

    `selection` gives each element's place in the flattened parameter. None is the parameter itself.
    """

    def __init__(
        self, graph: Graph, tensor: Tensor, parameter: Parameter, selection: Tensor | None
    ) -> None:
        super().__init__(graph, tensor)
        self.parameter, self.selection, self.is_noisy = parameter, selection, True

    def _selected(self, whole: Tensor) -> Tensor:
        return whole if self.selection is None else whole.take(self.selection)

    @property
    def index(self) -> Tensor:
        return self.parameter.index if self.selection is None else self.selection

    @cached_property
    def mean(self) -> Tensor:
        return self.graph.tap(self.fixed, None, [ElementwiseUse(self)])

    @cached_property
    def fixed(self) -> Tensor:
        return self._selected(self.parameter.mean)

    @cached_property
    def variance(self) -> Tensor:
        return self._selected(self.parameter.variance)

    @property
    def mean_in_use(self) -> Tensor:
        return self.fixed

    @cached_property
    def is_distinct(self) -> bool:
        """Whether no element of the parameter occurs twice."""
        return self.selection is None or bool(self.selection.flatten().bincount().max() <= 1)

    def rearranged(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        return Weight(self.graph, function(self.tensor), self.parameter, function(self.index))


def means(tree: Any) -> Any:
    """`tree` with each operand replaced by its mean."""
    return mapped(lambda operand: operand.mean, tree, Operand)


def variances(tree: Any) -> Any:
    """`tree` with each operand replaced by its variance."""
    return mapped(lambda operand: operand.variance, tree, Operand)


def has_noise(tree: Any) -> bool:
    return any(operand.is_noisy for operand in leaves(tree, Operand))


def as_operands(*values: Any) -> list[Operand]:
    """`values`, with numbers and integer tensors made operands like the first operand there."""
    like = leaves(values, Operand)[0]
    dtype, device = like.tensor.dtype, like.tensor.device
    return [
        value
        if isinstance(value, Operand)
        else Operand(like.graph, torch.as_tensor(value, dtype=dtype, device=device))
        for value in values
    ]


def total(*terms: Tensor | None) -> Tensor | None:
    """The sum of the terms that are not None."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
