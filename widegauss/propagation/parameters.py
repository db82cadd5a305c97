"""A noisy parameter, and selections of its elements."""

from functools import cached_property

import torch
from torch import Tensor


class Parameter:
    """A tensor of independent noisy weights. `variance` broadcasts to `mean`, which is contiguous
    and has its storage to itself.

    `changes` [draws, *mean.shape] are what the draws that check the closed form add to it. A
    dropout mask has none.
    """

    def __init__(
        self, name: str, mean: Tensor, variance: Tensor, changes: Tensor | None = None
    ) -> None:
        self.name, self.mean, self.variance = name, mean, variance.expand_as(mean)
        self.changes = changes
        # What the model is given. A gradient reaches it only by a way that no rule has seen.
        tracked = mean if mean.requires_grad else mean.detach().requires_grad_()
        self.stand_in = tracked.view_as(mean)

    @cached_property
    def index(self) -> Tensor:
        """Each element's place in the flattened parameter."""
        return torch.arange(self.mean.numel(), device=self.mean.device).view_as(self.mean)


class Elements:
    """The elements of a parameter that `tensor` holds.

    `selection` gives each one's place in the flattened parameter. None is the parameter itself.
    """

    def __init__(self, tensor: Tensor, parameter: Parameter, selection: Tensor | None) -> None:
        self.tensor, self.parameter, self.selection = tensor, parameter, selection

    def _selected(self, whole: Tensor) -> Tensor:
        return whole if self.selection is None else whole.take(self.selection)

    @property
    def index(self) -> Tensor:
        return self.parameter.index if self.selection is None else self.selection

    @cached_property
    def fixed(self) -> Tensor:
        return self._selected(self.parameter.mean)

    @cached_property
    def variance(self) -> Tensor:
        return self._selected(self.parameter.variance)

    @property
    def changes(self) -> Tensor | None:
        """[draws, *tensor.shape]"""
        changes = self.parameter.changes
        if changes is None or self.selection is None:
            return changes
        return changes.reshape(len(changes), self.parameter.mean.numel())[:, self.selection]

    @cached_property
    def is_distinct(self) -> bool:
        """Whether no element of the parameter occurs twice."""
        if self.selection is None or self.selection.numel() == 0:
            return True
        tensor = self.tensor
        is_view = tensor.untyped_storage() is self.parameter.mean.untyped_storage()
        if is_view and (tensor.is_contiguous() or (tensor.dim() == 2 and tensor.T.is_contiguous())):
            return True  # this spares a read from the device
        return bool(self.selection.flatten().bincount().max() <= 1)
