"""The outputs of the real noisy model, for draws that a seed fixes."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from widegauss._utils import checks
from widegauss.propagation.model.model import Problem, Tensors, flat
from widegauss.propagation.model.modes import Generators, OwnGenerators, SavingCopies
from widegauss.propagation.noise.forms import SHARED

# The streams of random numbers of one draw.
_GAUSSIAN, _OF_THE_MODEL, _OF_THE_CLOSED_FORM = range(3)


def checked_seed(seed: int | None) -> int:
    """None takes one from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return checks.integer("seed", seed, 0, 2**64 - 1)


def _generators(*key: int) -> Generators:
    @functools.cache
    def on(device: torch.device) -> torch.Generator:
        entropy = np.random.SeedSequence([*key, device.type == "cpu", device.index or 0])
        return torch.Generator(device).manual_seed(int(entropy.generate_state(1, np.uint64)[0]))

    return on


def plain_outputs(problem: Problem) -> tuple[Tensor, bool]:
    """The outputs with no noise added, and whether the model draws random numbers."""
    generators = OwnGenerators(_generators(0))
    outputs, met_dropout = problem.call({}, generators)
    if problem.dropout and not met_dropout:
        raise ValueError("dropout is True, but the model applies no dropout of a rate above 0")
    return outputs, generators.count > 0


class Draws:
    """Each draw has a number. `is_random` says whether the model draws random numbers itself."""

    def __init__(
        self, problem: Problem, seed: int, is_random: bool, differentiable: bool = False
    ) -> None:
        self.differentiable = differentiable
        self.problem, self.seed, self.is_random = problem, seed, is_random

    def changes(self, number: int) -> Tensors:
        """This draw of each noise, in its own coordinates, and of the shared normals."""
        generators, changes = _generators(self.seed, number, _GAUSSIAN), {}
        for name, noise in self.problem.noises.items():
            mean = self.problem.means[name]
            normals = mean.new_empty(noise.coordinates(mean))
            changes[name] = normals.normal_(generator=generators(mean.device)).mul_(noise.std)
        shared = self.problem.empty_shared()
        return changes | {SHARED: shared.normal_(generator=generators(shared.device))}

    def stacked(self, numbers: range) -> Tensors:
        """The `changes` of these draws, which may be none."""
        if not numbers:
            return self.problem.no_changes()
        each = [self.changes(number) for number in numbers]
        return {name: torch.stack([one.pop(name) for one in each]) for name in list(each[0])}

    def normals(self, numbers: range, source: tuple[int, ...], like: Tensor) -> Tensor:
        """[len(numbers), *like.shape], for one `source` of noise in the closed form."""
        normals = like.new_empty(len(numbers), *like.shape)
        for number, row in zip(numbers, normals, strict=True):
            generators = _generators(self.seed, number, _OF_THE_CLOSED_FORM, *source)
            row.normal_(generator=generators(like.device))
        return normals

    def outputs(
        self,
        number: int,
        changes: Tensors,
        scale: Tensor | float = 1,
        mode: TorchFunctionMode | None = None,
    ) -> Tensor:
        """[B, q], with `scale` times the changes. Every scale has the same dropout masks."""
        noisy = {}
        for name, noise in self.problem.noises.items():
            mean = self.problem.means[name]
            change = noise.change(changes[name], changes[SHARED], mean)
            if isinstance(scale, Tensor):
                noisy[name] = mean + scale * change
            else:
                noisy[name] = mean.add(change, alpha=scale)
        generators = OwnGenerators(_generators(self.seed, number, _OF_THE_MODEL))
        mode = SavingCopies() if self.differentiable else mode
        return flat(self.problem.call(noisy, generators if self.is_random else None, mode)[0])

    def single(self, number: int) -> Tensor:
        return self.outputs(number, self.changes(number))

    def pairs(self, numbers: range, known: Tensors | None = None) -> Iterator[Tensor]:
        """[2, B, q] for each draw, with its changes added and subtracted.

        `known` has the `changes` of the first draws, stacked.
        """
        for number in numbers:
            if known and number < len(known[SHARED]):
                changes = {name: stacked[number] for name, stacked in known.items()}
            else:
                changes = self.changes(number)
            plus = self.outputs(number, changes)
            minus = self.outputs(number, changes, -1) if self.problem.noises else plus
            yield torch.stack([plus, minus])


def draw_outputs(problem: Problem, count: int, seed: int | None) -> Tensor:
    """[count, B, q]: independent draws, none of which `propagate` makes with this seed."""
    problem = problem.detached()
    draws = Draws(problem, checked_seed(seed), plain_outputs(problem)[1])
    numbers = range(checks.LIMITS["draws"], checks.LIMITS["draws"] + count)
    return torch.stack([draws.single(number).detach() for number in numbers])
