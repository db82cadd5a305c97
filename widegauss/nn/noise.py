"""Where the Gaussian layers of a body get their weights while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from widegauss.nn.gaussian import Gaussian


def fresh_weights(tensor: Gaussian) -> Tensor:
    """One draw, from torch's generator."""
    mean, std = tensor.moments()
    return torch.addcmul(mean, std, torch.randn_like(mean))


class Source:
    """Gives a tensor the same weights however often it is used in one pass."""

    def weights(self, tensor: Gaussian) -> Tensor:
        raise NotImplementedError

    def output_noise(self, layer: Any, x: Tensor) -> Tensor | None:
        """Normals for a dense layer's outputs, if that is as exact as drawing its weights."""
        return None


class NoNoise(Source):
    def weights(self, tensor: Gaussian) -> Tensor:
        return tensor.moments()[0]


class OneDraw(Source):
    """One draw for a whole batch, as training may use. `drawn` may be filled beforehand."""

    def __init__(self) -> None:
        self.drawn: dict[Gaussian, Tensor] = {}

    def weights(self, tensor: Gaussian) -> Tensor:
        if tensor not in self.drawn:
            self.drawn[tensor] = fresh_weights(tensor)
        return self.drawn[tensor]


_SOURCE: ContextVar[Source | None] = ContextVar("source", default=None)


def current_source() -> Source | None:
    return None if torch.compiler.is_compiling() else _SOURCE.get()


@contextmanager
def drawing_from(source: Source) -> Iterator[None]:
    token = _SOURCE.set(source)
    try:
        yield
    finally:
        _SOURCE.reset(token)
