"""Counter-based draws: each is fixed by the seed, its stream, its example, its unit and its number.

The ops' `where` is (stream, first example, first unit, first draw).
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from widegauss.activations import Activation
from widegauss.formulas import sampling as reference
from widegauss.ops._library import Op

GENERATOR_VERSION = 1


class Stream(IntEnum):
    """Uses of one seed that must not share draws. Saved priors depend on these numbers."""

    LATTICE = 0
    PRIOR = 1
    HIDDEN = 2
    OUTPUT = 3
    SPLIT = 4
    LAYERS = 16  # and up: one for each sampled tensor of a deep network


def _fake_normal(
    seed: Tensor, where: list[int], rows: int, count: int, units: int, dtype: torch.dtype
) -> Tensor:
    return seed.new_empty(rows, count, units, dtype=dtype)


standard_normal = Op(
    "standard_normal(Tensor seed, SymInt[] where, SymInt rows, SymInt count, SymInt units, "
    "ScalarType dtype) -> Tensor",
    reference=reference.standard_normal,
    fake=_fake_normal,
).overload


def _fake_conditional(mean: Tensor, var: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, count, _kind, _parameter = rest
    shape = (mean.shape[0], count, weight.shape[0])
    return mean.new_empty(shape), mean.new_empty(shape)


def _reference_conditional(*args: Any) -> tuple[Tensor, Tensor]:
    mean, var, weight_mean, weight_std, seed, where, count, kind, parameter = args
    phi = Activation.from_kind(kind, parameter)
    return reference.conditional_moments(
        mean, var, weight_mean, weight_std, seed, where, count, phi
    )


conditional_moments = Op(
    "conditional_moments(Tensor mean, Tensor var, Tensor weight_mean, Tensor weight_std, "
    "Tensor seed, SymInt[] where, SymInt count, int kind, float parameter) -> (Tensor, Tensor)",
    reference=_reference_conditional,
    fake=_fake_conditional,
).overload


@dataclass(frozen=True)
class Draws:
    """Draws `first` to `first + count` of each example from `example` on."""

    seed: Tensor
    count: int
    example: int = 0
    first: int = 0  # a multiple of 4

    def where(self, stream: int, unit: int = 0) -> list[int]:
        return [int(stream), self.example, unit, self.first]

    def normals(self, stream: int, rows: int, units: int, dtype: torch.dtype) -> Tensor:
        """[rows, count, units]"""
        noise: Tensor = standard_normal(
            self.seed, self.where(stream), rows, self.count, units, dtype
        )
        return noise
