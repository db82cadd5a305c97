"""A model with its input and its noise: its plain outputs, and those of one draw."""

import copy
import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from widegauss._utils.precision import full_precision, no_autocast
from widegauss._utils.progress import late_progress
from widegauss.propagation.model.generators import OwnGenerators, normals, seeded
from widegauss.propagation.model.modes import CallMode, SavingCopies
from widegauss.propagation.model.pure import PureFunction, Tensors
from widegauss.propagation.noise.forms import COMMON, Independent, Noise

_TF32_TOLERANCE = 1e-2  # it keeps ten bits, and a GPU may use it for float32
_MASKED = -5e8  # an output below this, such as -1e9, says nothing of the others' size


def flat(outputs: Tensor) -> Tensor:
    """[examples, q]"""
    return outputs.reshape(len(outputs), math.prod(outputs.shape[1:]))


def tolerance(like: Tensor) -> float:
    """A relative difference that rounding stays under."""
    if like.dtype == torch.float32 and not like.is_cpu:
        return _TF32_TOLERANCE
    return math.sqrt(torch.finfo(like.dtype).eps)


def unmasked(outputs: Tensor) -> Tensor:
    """With zeros for those that are masked, or not finite."""
    return outputs.where(outputs.isfinite() & (outputs > _MASKED), 0)


def are_close(found: Tensor, expected: Tensor) -> bool:
    """Whether each example's outputs are the same but for rounding."""
    if found.shape != expected.shape:
        return False
    sizes = unmasked(expected).norm(dim=1)
    gaps = (unmasked(found) - unmasked(expected)).norm(dim=1)
    return bool((gaps <= tolerance(found) * (sizes + sizes.mean())).all())


@dataclass(eq=False)
class Model:
    """Making one runs the model once, without noise.

    Attributes:
        means: the tensors of `function`, detached.
        plain: [B, q], the outputs without noise, which have `shape` before they are flattened.
        is_random: whether the model draws random numbers itself.
        operations, elements: the size of a pass, as `CallMode` counts it.
        holds_a_gradient: whether some other tensor wants one, such as one that `outputs` holds.
        layer_inputs: if it `is_head`, and the outputs are that dense layer's one result, what each
            noisy parameter multiplies, [B, n]. Otherwise it is empty.
    """

    function: PureFunction
    noises: dict[str, Noise]  # of the tensors that have any
    seed: int
    is_linear: bool = False  # whether the moments are to be those of the linearised model
    wants_gradients: bool = False  # whether they are to have gradients
    shows_progress: bool = False
    is_head: bool = False  # whether only one layer can read the noisy parameters
    differentiable: bool = False  # whether calls keep a graph, as they do to find those gradients
    in_float64: bool = False  # whether calls widen every operation to that

    def __post_init__(self) -> None:
        self.means, self._attached_noises = self.function.tensors, self.noises
        self.exact_parameters = self.function.parameters.keys() - self.noises
        detached = self.with_tensors([tensor.detach() for tensor in self.tensors])
        self.means, self.noises = detached.means, detached.noises
        generators, noisy = OwnGenerators(seeded(0)), {name: self.own(name) for name in self.noises}
        with no_autocast(self.tensors[0]):
            plain, seen = self(noisy, generators)
        if self.function.dropout and not seen.met_dropout:
            raise ValueError("dropout is True, but the model applies no dropout of a rate above 0")
        self.is_random = generators.count > 0
        self.operations, self.elements = seen.operations, seen.elements
        self.plain, self.shape = flat(plain.detach()), plain.shape
        self.holds_a_gradient = plain.requires_grad
        self.layer_inputs = {}
        if self.is_head and not (self.is_random or self.function.is_scripted):
            self.layer_inputs = seen.layer_inputs(plain, noisy)

    def __call__(
        self,
        given: Tensors,
        generators: OwnGenerators | None,
        mode: TorchFunctionMode | None = None,
    ) -> tuple[Tensor, CallMode]:
        """As the `PureFunction`, with their means for the tensors that are not `given`."""
        tensors = given | {
            name: mean if name in self.exact_parameters else self.own(name)
            for name, mean in self.means.items()
            if name not in given
        }
        return self.function(tensors, generators, mode, self.in_float64)

    def progress(self, title: str, total: int) -> AbstractContextManager[Callable[[float], None]]:
        return late_progress(title, total, self.shows_progress)

    # Its tensors, and models with others.

    @property
    def tensors(self) -> list[Tensor]:
        of_noises = [tensor for noise in self.noises.values() for tensor in noise.tensors.values()]
        return [*self.means.values(), *of_noises]

    @property
    def noisy_parameters(self) -> list[str]:
        return [name for name in self.noises if name in self.function.parameters]

    @property
    def can_vary(self) -> bool:
        return bool((self.noises or self.is_random) and self.plain.numel())

    def own(self, name: str) -> Tensor:
        """A tensor with this mean, for a model that may write to it."""
        mean = self.means[name]
        return mean.view_as(mean) if name in self.function.not_copied else mean.clone()

    def replace(self, **attributes: Any) -> Self:
        new = copy.copy(self)
        vars(new).update(attributes)
        return new

    def with_tensors(self, tensors: list[Tensor], **attributes: Any) -> Self:
        """With these in place of `tensors`, and its `own` exact parameters, which calls share."""
        rest = iter(tensors)
        new = self.replace(means={name: next(rest) for name in self.means}, **attributes)
        new.means |= {name: new.own(name) for name in self.exact_parameters}
        new.noises = {name: noise.with_tensors(rest) for name, noise in self.noises.items()}
        return new

    def attached(self) -> Self:
        """With the user's own tensors. It holds no copies, so is not to be called."""
        noises = {name: self._attached_noises[name] for name in self.noises}
        return self.replace(means=self.function.tensors, noises=noises)

    def without(self, names: Collection[str]) -> Self:
        """With no noise on these parameters."""
        return self.replace(noises={n: each for n, each in self.noises.items() if n not in names})

    # Parts of the batch.

    @property
    def rows(self) -> int:
        """The first dimension of the first input that has one: the batch, in most models."""
        inputs = (self.means[name] for name in self.function.inputs.tensors)
        return next((len(tensor) for tensor in inputs if tensor.dim() > 0), 1)

    def is_batched(self, name: str) -> bool:
        return name in self.function.inputs.tensors and self.means[name].shape[:1] == (self.rows,)

    def part(self, rows: slice | list[int]) -> Self:
        """With these rows of each input that has as many as the first."""
        if rows == slice(None):
            return self
        means, noises = dict(self.means), dict(self.noises)
        for name in filter(self.is_batched, self.function.inputs.tensors):
            if name in noises:
                noises[name] = Independent(noises[name].tensors["std"].expand_as(means[name])[rows])
            means[name] = means[name][rows]
        return self.replace(means=means, noises=noises, plain=self.plain[rows])

    def stands_alone(self, rows: slice | list[int]) -> bool:
        """Whether these examples give alone what they give in the batch."""
        try:
            return len(self.plain) == self.rows and self.part(rows).gives_plain()
        except Exception:  # the model's own: some other argument is made for the whole batch
            return False

    def gives_plain(self) -> bool:
        """Whether another run gives each example its `plain` outputs."""
        return are_close(flat(self({}, OwnGenerators(seeded(0)))[0]).detach(), self.plain)

    # Draws, each of which has a number.

    def noise(self, numbers: range) -> Tensors:
        """These draws of each noise, in its own coordinates, and of the common normals, stacked."""
        drawn, like, size = {}, self.plain, 0
        for stream, (name, noise) in enumerate(self.noises.items(), 1):
            mean = self.means[name]
            own = normals(self.seed, stream, numbers, noise.coordinates(mean), mean)
            drawn[name] = own.mul_(noise.std)
            if noise.common_size:
                like, size = mean, noise.common_size
        return drawn | {COMMON: normals(self.seed, 0, numbers, (size,), like)}

    def generators(self, number: int) -> OwnGenerators:
        """For the random numbers that the model itself draws, such as dropout masks."""
        return OwnGenerators(seeded(self.seed, number))

    def perturbed(
        self,
        generators: OwnGenerators,
        noise: Tensors,
        scale: Tensor | float = 1,
        mode: TorchFunctionMode | None = None,
    ) -> Tensor:
        """[B, q], with `scale` times one draw's `noise`.

        It runs at full precision, since the rounding of TF32 would hide weak noise.
        """
        mode, noisy = SavingCopies() if self.differentiable else mode, {}
        with full_precision():
            for name, each in self.noises.items():
                mean = self.means[name]
                delta = each.delta(noise[name], noise[COMMON], mean)
                if isinstance(scale, Tensor):
                    noisy[name] = mean + scale * delta
                else:
                    noisy[name] = mean.add(delta, alpha=scale)
            return flat(self(noisy, generators if self.is_random else None, mode)[0])
