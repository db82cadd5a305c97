"""Nested tuples, lists and dictionaries, as torch's functions and models take and return them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def leaves(tree: Any, kind: type = Tensor) -> list[Any]:
    """Each value of type `kind` in `tree`, in order."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch, kind)]
    return []


def mapped(function: Callable[[Any], Any], tree: Any, kind: type = Tensor) -> Any:
    """`tree` with `function` applied to each value of type `kind`, in the order of `leaves`."""
    if isinstance(tree, kind):
        return function(tree)
    if not leaves(tree, kind):
        return tree
    if isinstance(tree, dict):
        return {key: mapped(function, branch, kind) for key, branch in tree.items()}
    branches = [mapped(function, branch, kind) for branch in tree]
    return getattr(tree, "_make", type(tree))(branches)  # a named tuple has `_make`
