"""The tables of rules, and how a call finds its rule."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from widegauss.propagation.model.attention import ATTENTION
from widegauss.propagation.model.functions import Function, named

Rule = TypeVar("Rule", bound=Function)

RULES: dict[Function, Function] = {}
DECOMPOSITIONS = dict(ATTENTION)
LINEARISED: set[Function] = set()  # the rules that take their function at its input's mean
# Torch also takes NumPy's names for its arguments.
_KEYWORDS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}


def register(*functions: Function) -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for some of torch's `functions`.

    When one of them meets a noisy tensor, `propagate` calls `rule(function, *args, **kwargs)`, with
    an `Operand` in place of each floating-point tensor. The rule returns a `Noisy`, or
    `NotImplemented` to have the call linearised. It replaces any earlier rule, and also serves the
    in-place form. `torch.f`, `torch.Tensor.f` and `torch.nn.functional.f` are three functions.
    """
    for function in functions:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"register was given {function!r}, but takes functions, such as torch.tanh or a "
                "custom op of torch.ops"
            )

    def decorator(rule: Rule) -> Rule:
        for function in functions:
            RULES[function] = rule
            DECOMPOSITIONS.pop(function, None)
        return rule

    return decorator


def decompose(*functions: Function) -> Callable[[Rule], Rule]:
    """As `register`, for a function that rewrites `functions` in simpler ones, on plain tensors."""

    def decorator(decomposition: Rule) -> Rule:
        DECOMPOSITIONS.update(dict.fromkeys(functions, decomposition))
        return decomposition

    return decorator


def linearised(rule: Rule) -> Rule:
    LINEARISED.add(rule)
    return rule


def out_of_place(func: Function, name: str) -> Function | None:
    """The function whose rule serves the in-place `func`, if there is one."""
    stem = {"__idiv__": "div", "__itruediv__": "div", "__ipow__": "pow"}.get(name, name.rstrip("_"))
    return next((each for each in (func, *named(stem)) if each in RULES), None)


_signature = functools.cache(inspect.signature)


def bind(rule: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The arguments in the one spelling that rules take, or None if `rule` does not take them."""
    if kwargs.get("out") is not None:
        return None
    kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    try:
        _signature(rule).bind(None, *args, **kwargs)
    except TypeError:
        return None
    return tree_map_only(np.generic, np.generic.item, (args, kwargs))


def is_ordinary(value: Any) -> bool:
    """Whether rules can take it: they are written for real, dense numbers."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_complex()
    return not isinstance(value, complex)
