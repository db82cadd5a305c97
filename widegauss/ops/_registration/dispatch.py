"""Registers a function as `torch.ops.widegauss.NAME`, with its schema, fake and vmap rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("widegauss", "DEF")
Function = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    name: str
    dispatched: Function  # through torch's dispatcher, where tracers, modes and subclasses see it
    direct: Function  # the function that the dispatcher ends at


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def wanted(needs: int) -> list[int]:
    """The tensors whose gradients are asked for: bit i of `needs` stands for tensor i."""
    return [i for i in range(needs.bit_length()) if needs >> i & 1]


def each(function: Function, results: Any) -> Any:
    """Applies `function` to a tensor, or to each one of a tuple or a list."""
    if isinstance(results, Tensor):
        return function(results)
    return type(results)(function(result) for result in results)


def _in_one_call(
    op: Function, size: int, mapped: dict[int, Tensor], args: Sequence[Any], row_arguments: int
) -> Any:
    rows = [
        mapped[i] if i in mapped else args[i].expand(size, *args[i].shape)
        for i in range(row_arguments)
    ]
    results = op(*[row.flatten(0, 1) for row in rows], *args[row_arguments:])
    return each(lambda result: result.unflatten(0, rows[0].shape[:2]), results)


def _in_a_loop(op: Function, size: int, mapped: dict[int, Tensor], args: Sequence[Any]) -> Any:
    members = [
        op(*[mapped[i][k] if i in mapped else arg for i, arg in enumerate(args)])
        for k in range(size)
    ]
    if isinstance(members[0], Tensor):
        return torch.stack(members)
    return type(members[0])(torch.stack(parts) for parts in zip(*members, strict=True))


def _vmap_rule(op: Function, row_arguments: int) -> Function:
    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        mapped = {
            i: args[i].movedim(dim, 0) for i, dim in enumerate(in_dims) if isinstance(dim, int)
        }
        if max(mapped) < row_arguments:
            results = _in_one_call(op, info.batch_size, mapped, args, row_arguments)
        else:
            results = _in_a_loop(op, info.batch_size, mapped, args)
        return results, each(lambda _: 0, results)

    return rule


def register(
    name: str, schema: str, run: Function, *, fake: Function, row_arguments: int = 0
) -> Op:
    """The first `row_arguments` have a row for each example, as the results do."""
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op: Function = getattr(torch.ops.widegauss, name).default
    torch.library.register_fake(f"widegauss::{name}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"widegauss::{name}", _vmap_rule(op, row_arguments), lib=LIBRARY)
    return Op(name, op, run)
