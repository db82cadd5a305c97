"""Torch's dropout functions, and the masks that they draw."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.model.functions import Function

# Each with the number of last dimensions that share one draw.
FUNCTIONS: dict[Function, int] = {
    torch.dropout: 0,
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
# The rest have no rule, so only draws can follow them.
ALL_FUNCTIONS = {
    *FUNCTIONS,
    *_RECURRENT,
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.feature_dropout),
    torch.alpha_dropout,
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


def in_attention(func: Function, args: Any, kwargs: dict[str, Any]) -> float:
    """The rate of dropout in a call of one of torch's two functions for attention."""
    place = 10 if func is functional.multi_head_attention_forward else 4
    return args[place] if len(args) > place else kwargs.get("dropout_p", 0.0)


def switched(
    func: Function, args: Any, kwargs: dict[str, Any], on: bool
) -> tuple[Any, dict[str, Any], float]:
    """The arguments of a call of one of `ALL_FUNCTIONS`, with its dropout `on`, and its rate.

    Dropout that acts although it is not `on` is refused.
    """
    if func in _RECURRENT:  # with or without the sizes of a packed batch, then layers and rate
        place = 6 if isinstance(args[3], bool) else 7
        rate = args[place - 1] if args[place - 2] > 1 else 0.0
    else:
        place, rate = 2, args[1] if len(args) > 1 else kwargs.get("p", 0.5)
    keyword = "train" if "train" in kwargs else "training"
    acts = args[place] if len(args) > place else kwargs.get(keyword, True)
    if rate > 0 and acts and not on:
        raise ValueError(
            "the model applies dropout, since it is in training mode: call model.eval(), or "
            "pass dropout=True to count it as noise"
        )
    if rate > 0 and on and len(args) > place:
        args = (*args[:place], True, *args[place + 1 :])
    elif rate > 0 and on:
        kwargs = {**kwargs, keyword: True}
    return args, kwargs, rate
