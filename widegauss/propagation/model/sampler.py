"""Runs the model on many draws: several at once under vmap, if it is small and allows that."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from widegauss.propagation.model.generators import OwnGenerators
from widegauss.propagation.model.model import Model, are_close
from widegauss.propagation.model.pure import Tensors

# Work is counted in elements that operations write, so that no result depends on a clock.
_CALL_WORK, _OPERATION_WORK = 40_000, 4_000  # what Python adds to a pass, and to each operation
_PRODUCTS_PER_ELEMENT = 128  # so many multiply-adds of a dense layer count as one element
_AT_ONCE = 2**21  # elements in one pass under vmap; more would leave the cache
_FEWEST_AT_ONCE = 16  # with fewer draws, vmap costs more than it saves


def one_draw(noise: Tensors, place: int) -> Tensors:
    return {name: stacked[place] for name, stacked in noise.items()}


def _under_vmap(
    model: Model, generators: OwnGenerators, noise: Tensors, scale: float, randomness: str
) -> Tensor:
    one = partial(model.perturbed, generators, scale=scale)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops
        return torch.func.vmap(one, randomness=randomness)(noise)


def _allows_vmap(model: Model) -> bool:
    """Whether a draw gives under vmap what it gives alone, and has random numbers of its own there.
    A recurrent layer's dropout, for one, may share them."""
    noise, (of_one, of_both, shared) = model.noise(range(2)), map(model.generators, (0, 0, 0))
    try:
        together = _under_vmap(model, shared, noise, 1, "same")
        if model.is_random:
            _under_vmap(model, of_both, noise, 1, "different")
    except Exception:  # the model's own, as where it reads a value or writes to a new tensor
        return False
    alone = model.perturbed(of_one, one_draw(noise, 1))
    return are_close(together[1].detach(), alone.detach()) and of_both.count == 2 * of_one.count


@dataclass(frozen=True)
class Sampler:
    """The model's own random numbers depend on which draws go together, so a pass for gradients
    must take the same `groups`."""

    at_once: int
    work: int  # of one draw
    overhead: int  # what Python adds to that

    @classmethod
    def of(cls, model: Model) -> Self:
        size = model.elements + sum(model.means[name].numel() for name in model.noises) + 1
        weights = sum(model.means[name].numel() for name in model.function.parameters)
        at_once = _AT_ONCE // size
        # No mode sees how large the tensors inside TorchScript are.
        if at_once < _FEWEST_AT_ONCE or model.function.is_scripted or not _allows_vmap(model):
            at_once = 1
        python = (_CALL_WORK + _OPERATION_WORK * model.operations) // at_once
        return cls(at_once, size + weights * model.rows // _PRODUCTS_PER_ELEMENT, python)

    def groups(self, numbers: range) -> Iterator[range]:
        return (numbers[i : i + self.at_once] for i in range(0, len(numbers), self.at_once))

    def outputs(self, model: Model, group: range, noise: Tensors, scale: float = 1) -> Tensor:
        """[len(group), B, q], with `scale` times the group's `noise`."""
        generators = model.generators(group.start)
        if len(group) > 1:
            return _under_vmap(model, generators, noise, scale, "different")
        return model.perturbed(generators, one_draw(noise, 0), scale)[None]

    def draws(self, model: Model, numbers: range) -> Iterator[tuple[range, Tensor]]:
        for group in self.groups(numbers):
            yield group, self.outputs(model, group, model.noise(group))
