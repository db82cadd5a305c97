"""The outputs of the real noisy model, for draws that a seed fixes."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.modes import Generators, OwnGenerators, SavingCopies
from widegauss.propagation.problem import Problem, Tensors

# The streams of random numbers of one draw.
_GAUSSIAN, _OF_THE_MODEL = range(2)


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
        """What this draw adds to each noisy tensor."""
        generators, changes = _generators(self.seed, number, _GAUSSIAN), {}
        for name, std in self.problem.stds.items():
            mean = self.problem.means[name]
            noise = mean.new_empty(mean.shape).normal_(generator=generators(mean.device))
            changes[name] = noise.mul_(std)
        return changes

    def outputs(self, number: int, changes: Tensors, sign: int = 1) -> Tensor:
        """[B, q]. Both signs of a draw have the same dropout masks."""
        means = self.problem.means
        noisy = {name: means[name].add(change, alpha=sign) for name, change in changes.items()}
        generators = OwnGenerators(_generators(self.seed, number, _OF_THE_MODEL))
        mode = SavingCopies() if self.differentiable else None
        return self.problem.call(noisy, generators if self.is_random else None, mode)[0]

    def pairs(self, numbers: range, known: Tensors | None = None) -> Iterator[Tensor]:
        """[2, B, q] for each draw, with its changes added and subtracted.

        `known` has the `changes` of the first draws, stacked.
        """
        for number in numbers:
            if known and number < len(next(iter(known.values()))):
                changes = {name: stacked[number] for name, stacked in known.items()}
            else:
                changes = self.changes(number)
            plus = self.outputs(number, changes)
            yield torch.stack([plus, self.outputs(number, changes, -1) if changes else plus])


def draw_outputs(problem: Problem, count: int, seed: int | None) -> Tensor:
    """[count, B, q]: independent draws, none of which `propagate` makes with this seed."""
    problem = problem.with_tensors([tensor.detach() for tensor in problem.tensors])
    draws = Draws(problem, checked_seed(seed), plain_outputs(problem)[1])
    numbers = range(checks.LIMITS["draws"], checks.LIMITS["draws"] + count)
    return torch.stack([draws.outputs(n, draws.changes(n)).detach() for n in numbers])
