"""Torch's dropout functions, and the masks that they draw."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from widegauss.propagation.rules.registry import Function

# Each with the number of last dimensions that share one draw.
FUNCTIONS: dict[Function, int] = {
    torch.dropout: 0,
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}


def mask_of(
    func: Function,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> tuple[float, Sequence[int], bool]:
    """The rate of this call, the shape of its mask, and whether it works in place."""
    shared = FUNCTIONS[func]
    if func is functional.dropout2d:  # it takes any input as [batch, channels, ...]
        shared = max(input.dim() - 2, 0)
    shape = (*input.shape[: input.dim() - shared], *[1] * shared)
    return p if training and train else 0.0, shape, inplace


class DropoutOn(TorchFunctionMode):
    """Inside it, dropout acts in evaluation mode too."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.dropout:
            return func(*args[:2], **{**kwargs, "train": True})
        if func in (functional.alpha_dropout, functional.feature_alpha_dropout):
            raise ValueError("dropout is True, but the model has alpha dropout, which has no rule")
        if func in FUNCTIONS or func is functional.multi_head_attention_forward:
            kwargs = {**kwargs, "training": True}
        return func(*args, **kwargs)
