"""What the names of torch's functions say about them, and the tensors in their arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
_NAMESPACES = (functional, torch, Tensor, torch.special)

# These make steps, or hand a tensor's values or gradient to Python. Autograd may then be wrong.
JUMPS = (
    {
        name + end
        for name in ("round", "floor", "ceil", "trunc", "fix", "floor_divide", "heaviside", "frac")
        for end in ("", "_")
    }
    | {"remainder", "fmod", "sign", "item", "tolist", "numpy", "register_hook"}
    | {f"__{name}__" for name in ("floordiv", "mod", "bool", "int", "float", "array", "dlpack")}
)
# These read no values from their first argument, or only check that they are finite.
_FIRST_IS_A_TEMPLATE = (
    {"shape", "size", "dim", "ndim", "dtype", "device", "new", "new_tensor"}
    | {f"new_{fill}" for fill in ("zeros", "ones", "empty", "full")}
    | {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full")}
    | {"isnan", "isinf", "isfinite", "isneginf", "isposinf"}
)
_REST_ARE_TEMPLATES = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_KEEP_THEIR_VALUES = {"squeeze_", "unsqueeze_", "transpose_", "t_", "requires_grad_", "detach_"}
_EXPOSE_MEMORY = {"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"}
_OPERATORS = {"__setitem__", "__ipow__", "__idiv__", "__itruediv__", "__imod__", "__ifloordiv__"}


def named(names: str) -> list[Function]:
    """Torch's functions and tensor methods with any of these space-separated names."""
    return [
        getattr(namespace, name)
        for name in names.split()
        for namespace in _NAMESPACES
        if callable(getattr(namespace, name, None))
    ]


# An exported model calls torch.ops.aten. These take their arguments as the eager functions do.
_SAME_WHEN_EXPORTED = (
    "linear addmm matmul mm bmm conv1d conv2d conv3d add sub mul div cat stack flatten reshape "
    "clone contiguous relu gelu silu tanh sigmoid softplus leaky_relu hardtanh hardswish "
    "softmax log_softmax sum mean avg_pool2d adaptive_avg_pool2d scaled_dot_product_attention "
    "dropout feature_dropout alpha_dropout relu_ add_ mul_"
)
_EAGER_FORMS = {
    f"aten::{name}": next(getattr(n, name) for n in (torch, functional, Tensor) if hasattr(n, name))
    for name in _SAME_WHEN_EXPORTED.split()
}


def eager_form(func: Function) -> Function:
    """The function that a rule would be registered for."""
    schema = getattr(func, "_schema", None)
    return func if schema is None else _EAGER_FORMS.get(schema.name, func)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func)).partition(".")[0]  # without an op's overload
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


def may_write(func: Function, kwargs: dict[str, Any]) -> bool:
    """Whether the call may write to any argument, or hands its memory to code that may."""
    name, schema = name_of(func), getattr(func, "_schema", None)
    has_target = kwargs.get("out") is not None or kwargs.get("max_norm") is not None
    is_custom = hasattr(func, "overloads") or (schema is not None and schema.is_mutable)
    return has_target or is_custom or name in _EXPOSE_MEMORY or is_in_place(name, kwargs)


def storage_of(tensor: Tensor) -> object:
    """An object that a tensor shares with its views. A sparse one has no storage, so gets a new
    one each time, and is never found to have a record."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else torch.UntypedStorage()


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def total(*terms: Tensor | None) -> Tensor | None:
    """The sum of the terms that are not None."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
