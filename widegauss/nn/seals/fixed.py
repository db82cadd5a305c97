"""The tensors of a module that have no distribution, wherever it keeps them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from widegauss.nn.gaussian import Gaussian

_TORCHS_OWN = frozenset(vars(nn.Module()))
_DEEPEST = 3  # levels of lists and dictionaries


def fixed_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers."""
    return {
        name: tensor
        for prefix, child in module.named_modules()
        if not isinstance(child, Gaussian)
        for name, tensor in (
            *child.named_parameters(prefix, recurse=False),
            *child.named_buffers(prefix, recurse=False),
        )
    }


def _tensors_in(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.from_numpy(np.require(value, requirements=["C", "W"]))
    elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(f"{name}[{key}]", item, depth + 1)


def own_attributes(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors and arrays that the module itself holds outside its state_dict."""
    registered = {id(tensor) for tensor in module.parameters()}
    for name, value in vars(module).items():
        if name not in _TORCHS_OWN:
            yield from (pair for pair in _tensors_in(name, value) if id(pair[1]) not in registered)


def tensor_attributes(module: nn.Module) -> dict[str, Tensor]:
    """`own_attributes` of the module and of all below it, but for widegauss's own records."""
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, child in module.named_modules()
        if not type(child).__module__.startswith("widegauss.")
        for name, tensor in own_attributes(child)
    }
