"""A copy of a model for one call, so that the user's own is never written to.

`copy.deepcopy` would not do. It fails on a lock, copies all that the model refers to, such as a
trainer, and leaves a hook's closure pointing at the original.
"""

import copy
import dataclasses
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_CONSTANTS = {type(None), bool, int, float, str}
_CONTAINERS = {dict, OrderedDict, defaultdict, list, deque, set}
_CALLABLES = (FunctionType, MethodType, partial)


def _is_compiled(module: nn.Module) -> bool:
    dynamo = sys.modules.get("torch._dynamo")  # importing it takes seconds
    return dynamo is not None and isinstance(module, dynamo.OptimizedModule)


def _may_be_a_cache(value: Any) -> bool:
    """Whether it is a plain object with a tensor, or with room for one."""
    kind = type(value)
    if kind.__new__ is not object.__new__ or callable(value) or hasattr(kind, "__del__"):
        return False
    if hasattr(kind, "__slots__") or not hasattr(value, "__dict__"):
        return False
    holders = (type(None), Tensor, dict, list)
    return any(isinstance(each, holders) for each in vars(value).values())


class _Copier:
    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self.replace = replace
        self.copies: dict[int, Any] = {}  # by the id of the original
        self.callables: list[tuple[Any, Any]] = []  # the container and the key of each
        self.is_in_object = False

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self.copies:
            return self.copies[id(value)]
        if kind in _CONTAINERS:
            new = self.copies[id(value)] = value.copy()
            if value and kind is not set:
                self._fill(new)
        elif kind is tuple:
            new = tuple(map(self.copy, value))
        elif isinstance(value, Tensor):
            new = self.copies[id(value)] = self.replace(value)
        elif isinstance(value, nn.Module):
            new = self.copies[id(value)] = self._module(value)
        elif kind is SimpleNamespace or (
            dataclasses.is_dataclass(kind) and hasattr(value, "__dict__")
        ):
            new = self._attributes(value, copy.copy(value))
        elif not self.is_in_object and _may_be_a_cache(value):
            self.is_in_object = True  # the objects that it holds stay shared, or there is no end
            new = self._attributes(value, object.__new__(kind))
            self.is_in_object = False
        else:
            new = value
        return new

    def _fill(self, container: Any) -> None:
        entries = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in list(entries):
            if type(value) in _CONTAINERS and not value:  # a module has a dozen, for its hooks
                container[key] = self.copies.setdefault(id(value), value.copy())
            elif isinstance(value, _CALLABLES):
                self.callables.append((container, key))
            elif type(value) not in _CONSTANTS:
                container[key] = self.copy(value)

    def _attributes(self, original: Any, new: Any) -> Any:
        self.copies[id(original)] = new
        vars(new).update(vars(original))
        self._fill(vars(new))
        return new

    def _module(self, module: Any) -> nn.Module:
        if _is_compiled(module):
            return self.copy(module._orig_mod)
        if isinstance(module, torch.jit.ScriptModule):  # its attributes are held in C++
            new = copy.deepcopy(module)
            for old_part, new_part in zip(module.modules(), new.modules(), strict=True):
                for name, tensor in (*old_part._parameters.items(), *old_part._buffers.items()):
                    if tensor is not None:
                        setattr(new_part, name, self.copy(tensor))
            return new
        new = self._attributes(module, object.__new__(type(module)))
        vars(new).pop("_compiled_call_impl", None)
        if isinstance(new, nn.DataParallel):  # its threads would not be under our modes
            new.device_ids = new.device_ids[:1]
        return new

    def rebound(self, value: Any) -> Any:
        """`value`, with the copies in place of the originals that it is or refers to."""
        if id(value) in self.copies or not isinstance(value, _CALLABLES):
            return self.copies.get(id(value), value)
        self.copies[id(value)] = value  # a function may refer to itself
        new: Any
        if isinstance(value, MethodType):
            new = MethodType(value.__func__, self.rebound(value.__self__))
        elif isinstance(value, partial):
            keywords = {key: self.rebound(each) for key, each in value.keywords.items()}
            new = partial(self.rebound(value.func), *map(self.rebound, value.args), **keywords)
        else:
            new = self._function(value)
        self.copies[id(value)] = new
        return new

    def _cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # it is empty
            if (new := self.rebound(cell.cell_contents)) is not cell.cell_contents:
                return CellType(new)
        return cell

    def _function(self, function: FunctionType) -> FunctionType:
        names, old_cells = function.__globals__, function.__closure__ or ()
        changed = {
            name: self.copies[id(names[name])]
            for name in function.__code__.co_names
            if name in names and self.copies.get(id(names[name]), names[name]) is not names[name]
        }
        cells = tuple(map(self._cell, old_cells))
        old_defaults = function.__defaults__ or ()
        defaults = tuple(map(self.rebound, old_defaults))
        pairs = zip((*cells, *defaults), (*old_cells, *old_defaults), strict=True)
        if not changed and all(new is old for new, old in pairs):
            return function
        names = names | changed if changed else names
        new = FunctionType(function.__code__, names, function.__name__, defaults, cells)
        new.__kwdefaults__ = function.__kwdefaults__
        vars(new).update(vars(function))
        return new


def copied(model: Any, outputs: Any, replace: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    """A model with its own modules, attributes and containers, and `replace` of each tensor.

    Its hooks and `outputs` refer to the copy wherever they referred to the original. It may come in
    a tuple with some of its layers.
    """
    copier = _Copier(replace)
    model = copier.copy(model)
    for container, key in copier.callables:
        container[key] = copier.rebound(container[key])
    return model, copier.rebound(outputs)
