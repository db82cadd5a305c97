"""What the names of torch's functions say about them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.rules.registry import RULES, Function

_NAMESPACES = (functional, torch, Tensor, torch.special)

# These hand a tensor's values to Python.
TO_PYTHON = {"item", "tolist", "numpy", "__array__", "__dlpack__"} | {
    f"__{kind}__" for kind in ("bool", "int", "index", "float", "complex")
}
# Their gradient is zero everywhere, though noise does change their results.
STEPS = {
    name + end
    for name in ("round", "floor", "ceil", "trunc", "fix", "floor_divide", "heaviside")
    for end in ("", "_")
} | {"__floordiv__"}
# These read no values from their first argument, or only check that they are finite.
_FIRST_IS_A_TEMPLATE = (
    {"shape", "size", "dim", "ndim", "dtype", "device", "new", "new_tensor"}
    | {f"new_{fill}" for fill in ("zeros", "ones", "empty", "full")}
    | {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full")}
    | {"isnan", "isinf", "isfinite", "isneginf", "isposinf"}
)
_REST_ARE_TEMPLATES = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_KEEP_THEIR_VALUES = {"squeeze_", "unsqueeze_", "transpose_", "t_", "requires_grad_", "detach_"}
_OPERATORS = {"__setitem__", "__ipow__", "__idiv__", "__itruediv__", "__imod__", "__ifloordiv__"}


def named(names: str) -> list[Function]:
    """Torch's functions and tensor methods with any of these space-separated names."""
    return [
        getattr(namespace, name)
        for name in names.split()
        for namespace in _NAMESPACES
        if callable(getattr(namespace, name, None))
    ]


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name  # a property


def values_read(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments on whose values the result depends."""
    if name in _FIRST_IS_A_TEMPLATE:
        return args[1:]
    return args[:1] if name in _REST_ARE_TEMPLATES else (args, kwargs)


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the call writes to its first argument."""
    by_name = name.endswith("_") and not name.endswith("__") and name not in _KEEP_THEIR_VALUES
    return by_name or name in _OPERATORS or bool(kwargs.get("inplace"))


def out_of_place(func: Function, name: str) -> Function | None:
    """The function whose rule serves the in-place `func`, if there is one."""
    stem = {"__idiv__": "div", "__itruediv__": "div", "__ipow__": "pow"}.get(name, name.rstrip("_"))
    return next((each for each in (func, *named(stem)) if each in RULES), None)
