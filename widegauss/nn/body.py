"""Calling a user's module as a function from one tensor to another, with no side effects."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils.outputs import main_output
from widegauss.data.tensors import TEXT_FIELDS
from widegauss.nn.noise import OneDraw, Source, drawing_from


def _call(module: nn.Module, x: Tensor) -> Any:
    if x.dtype == torch.int64 and x.dim() == 3 and x.shape[1] in (2, 3):
        reader = module[0] if type(module) is nn.Sequential and len(module) == 1 else module
        accepted = inspect.signature(reader.forward).parameters
        if "attention_mask" in accepted:
            tokens, *masks = x.unbind(1)
            named = zip(TEXT_FIELDS[1:], masks, strict=False)
            return reader(tokens, **{name: mask for name, mask in named if name in accepted})
    return module(x)


@contextmanager
def _forgetting(body: nn.Module) -> Iterator[None]:
    """Undoes what `forward` stores on its modules, so that nothing is learned from a call."""
    before = [(vars(module), dict(vars(module))) for module in body.modules()]
    try:
        yield
    finally:
        for attributes, earlier in before:
            attributes.update(earlier)
            for name in attributes.keys() - earlier.keys():
                attributes.pop(name, None)


def run_body(body: nn.Module, x: Tensor, source: Source | None = None) -> Tensor:
    """`body` of a copy of `x`, to which it may write. By default the batch shares one draw."""
    if torch.compiler.is_compiling():
        output = main_output(_call(body, x.clone()))
    else:
        with _forgetting(body), drawing_from(source or OneDraw()):
            output = main_output(_call(body, x.clone()))
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the module returns a {type(output).__name__}, but must return a tensor, or a tuple, "
            "a dictionary or an object with `logits`"
        )
    return output


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def copy_hooks(source: nn.Module, target: nn.Module, without: tuple[type, ...] = ()) -> None:
    for number, hook in source._forward_pre_hooks.items():
        if not isinstance(hook, without):
            named = number in source._forward_pre_hooks_with_kwargs
            target.register_forward_pre_hook(hook, with_kwargs=named)
    for number, hook in source._forward_hooks.items():
        target.register_forward_hook(hook, with_kwargs=number in source._forward_hooks_with_kwargs)
