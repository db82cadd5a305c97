"""The model's arguments: the tensors inside them, and which of those `input_std` is for."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import Tensor

from widegauss.propagation.model.attention import is_causal_bias

Key = int | str  # an argument's position or keyword


def _parts(value: Any) -> dict[Any, Any]:
    """What a container or an object holds, by index, key or attribute."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Tensor | ModuleType | type):
        return {}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})
    return getattr(value, "__dict__", {})


def _path(owner: str, value: Any, key: Any) -> str:
    return f"{owner}[{key!r}]" if isinstance(value, Mapping | tuple | list) else f"{owner}.{key}"


def _tensors(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield path, value
    for key, part in _parts(value).items():
        yield from _tensors(_path(path, value, key), part, seen)


class Inputs:
    """`tensors` has each tensor in `x`, under a name such as "x[0].nodes"."""

    def __init__(self, x: Any) -> None:
        self.is_single = not isinstance(x, tuple | Mapping) or hasattr(x, "batch_sizes")
        self.arguments: dict[Key, Any] = {0: x} if self.is_single else _parts(x)
        self.paths = {key: "x" if self.is_single else f"x[{key!r}]" for key in self.arguments}
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[Key, dict[int, str]] = {}  # of each argument's tensors, by their ids
        for key, value in self.arguments.items():
            found = dict(_tensors(self.paths[key], value, set()))
            self._names[key] = {id(tensor): name for name, tensor in found.items()}
            self.tensors |= found
        if not self.tensors:
            raise TypeError(
                f"x is a {type(x).__name__} that holds no tensor, but must be a tensor, an object "
                "that holds some, a tuple of arguments or a dictionary of keywords"
            )
        self._masks = {name: t for name, t in self.tensors.items() if is_causal_bias(t)}
        self.tensors = {name: t for name, t in self.tensors.items() if name not in self._masks}
        self.arguments = self._with(self.tensors)  # so that later changes to `x` do not count

    def _with(self, tensors: Mapping[str, Tensor]) -> dict[Key, Any]:
        arguments, tensors = dict(self.arguments), {**tensors, **self._masks}
        for key, value in self.arguments.items():
            replaced = {number: tensors[name] for number, name in self._names[key].items()}
            if replaced:
                arguments[key] = copy.deepcopy(value, replaced)
            elif not callable(value):  # such as an empty cache, which the model fills
                with suppress(TypeError):  # what cannot be copied, such as a file, is shared
                    arguments[key] = copy.deepcopy(value)
        return arguments

    def filled(self, tensors: Mapping[str, Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Copies of the arguments and the keywords, with these tensors in them."""
        arguments = self._with(tensors)
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        return positional, {key: value for key, value in arguments.items() if isinstance(key, str)}

    def stds(self, input_std: Any) -> Iterator[tuple[str, str, Any]]:
        """For each deviation: its name in an error, the name of its tensor, and its value."""
        if input_std is None:
            return
        if not isinstance(input_std, tuple | list | Mapping):
            yield "input_std", self._only("input_std", "x", list(self.tensors)), input_std
            return
        if self.is_single and isinstance(input_std, Mapping) and 0 not in input_std:
            yield from self._inside(0, "input_std", "x", self.arguments[0], input_std)
            return
        for key, std in _parts(input_std).items():
            if std is None:
                continue
            if key not in self.arguments:
                raise ValueError(
                    f"input_std has the entry {key!r}, but x has only {list(self.arguments)}"
                )
            label = f"input_std[{key!r}]"
            yield from self._inside(key, label, self.paths[key], self.arguments[key], std)

    def _inside(
        self, argument: Key, label: str, path: str, value: Any, std: Any
    ) -> Iterator[tuple[str, str, Any]]:
        if not isinstance(std, tuple | list | Mapping):
            names = [self._names[argument][id(t)] for _, t in _tensors(path, value, set())]
            yield label, self._only(label, path, names), std
            return
        parts = _parts(value)
        for key, each in _parts(std).items():
            if each is None:
                continue
            if key not in parts and not hasattr(value, str(key)):
                raise ValueError(f"{label} has the entry {key!r}, but {path} has no such part")
            part = parts[key] if key in parts else getattr(value, key)
            yield from self._inside(
                argument, f"{label}[{key!r}]", _path(path, value, key), part, each
            )

    def _only(self, label: str, path: str, names: list[str]) -> str:
        """The one of `names` that a deviation can be meant for."""
        names = [name for name in names if name in self.tensors]
        if not names:
            raise TypeError(f"{label} is given, but {path} holds no tensor")
        floating = [name for name in names if self.tensors[name].is_floating_point()]
        if len(floating) > 1:
            raise ValueError(
                f"{path} has the floating-point tensors {', '.join(floating)}, so {label} must say "
                f"which it is for: give a tuple or a dictionary like {path}"
            )
        return (floating or names)[0]
