"""A noisy parameter, and selections of its elements."""

from functools import cached_property

import torch
from torch import Tensor

from widegauss.propagation.noise.forms import Noise


class Parameter:
    """A tensor of noisy weights, or a dropout mask. `mean` is contiguous, and has its storage to
    itself."""

    def __init__(self, name: str, mean: Tensor, noise: Noise, is_mask: bool = False) -> None:
        self.name, self.mean, self.noise, self.is_mask = name, mean, noise, is_mask
        # What the model is given. A gradient reaches it only by a way that no rule has seen.
        tracked = mean if mean.requires_grad else mean.detach().requires_grad_()
        self.stand_in = tracked.view_as(mean)

    @cached_property
    def variance(self) -> Tensor:
        return self.noise.marginal_variance(self.mean)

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

    def select(self, values: Tensor) -> Tensor:
        """[..., *tensor.shape]: the entries for these elements in [..., *the parameter's shape]."""
        if self.selection is None:
            return values
        first = values.dim() - self.parameter.mean.dim()
        stack = values.shape[:first]
        if values.numel() and not any(values.stride()):  # one number, which need not be copied
            return values[(0,) * values.dim()].expand((*stack, *self.selection.shape))
        return values.reshape(*stack, self.parameter.mean.numel())[..., self.selection]

    @property
    def index(self) -> Tensor:
        return self.parameter.index if self.selection is None else self.selection

    @cached_property
    def fixed(self) -> Tensor:
        mean, tensor = self.parameter.mean, self.tensor
        if self.selection is not None and self._is_view:
            return mean.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return self.select(mean)

    @cached_property
    def marginal_variance(self) -> Tensor:
        return self.select(self.parameter.variance)

    @property
    def _is_view(self) -> bool:
        return self.tensor.untyped_storage() is self.parameter.mean.untyped_storage()

    @cached_property
    def is_distinct(self) -> bool:
        """Whether no element of the parameter occurs twice."""
        if self.selection is None or self.selection.numel() == 0:
            return True
        tensor = self.tensor
        is_dense = tensor.is_contiguous() or (tensor.dim() == 2 and tensor.T.is_contiguous())
        if self._is_view and is_dense:
            return True  # this spares a read from the device
        return bool(self.selection.flatten().bincount().max() <= 1)
