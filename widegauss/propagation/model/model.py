"""A model with its input and its noise, checked, and calls of copies of it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from widegauss._utils.outputs import main_output
from widegauss._utils.precision import widened
from widegauss._utils.progress import late_progress
from widegauss.propagation.model.arguments import (
    Std,
    WeightStd,
    check_modules,
    check_values,
    checked_noise,
    weight_noises,
)
from widegauss.propagation.model.copies import copied
from widegauss.propagation.model.inputs import Inputs
from widegauss.propagation.model.modes import CallMode, OwnGenerators, traceable
from widegauss.propagation.noise.forms import SHARED, Independent, Noise
from widegauss.propagation.trace.records import storage_of

InputStd = Std | tuple[Any, ...] | Mapping[str, Any] | None
Outputs = Callable[[Any], Tensor] | None
Tensors = dict[str, Tensor]
_LARGE = 2**16  # elements of a parameter that is worth not copying


def flat(outputs: Tensor) -> Tensor:
    """[examples, q]"""
    return outputs.reshape(len(outputs), math.prod(outputs.shape[1:]))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


@dataclass(frozen=True)
class Problem:
    """Parameters and buffers go by their names in the model, and inputs by those in `Inputs`."""

    model: nn.Module  # as it was at the call
    outputs: Callable[[Any], Tensor]
    dropout: bool
    inputs: Inputs
    originals: Tensors  # the parameters and buffers that `model` holds
    exact_parameters: frozenset[str]
    kinds: frozenset[type]  # of the modules
    means: Tensors  # of the parameters, the buffers and the inputs
    noises: dict[str, Noise]  # of those that have any
    not_copied: frozenset[str] = frozenset()  # parameters that calls are given as they are, to read
    in_float64: bool = False  # whether calls widen every operation to that
    is_linear: bool = False  # whether the moments are those of the linearised model
    shows_progress: bool = False

    @classmethod
    def checked(
        cls,
        model: nn.Module,
        x: Any,
        weight_std: WeightStd,
        input_std: InputStd,
        dropout: bool,
        outputs: Outputs,
    ) -> Self:
        """From the arguments of `propagate`."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")
        if not isinstance(dropout, bool):
            raise TypeError(
                f"dropout is {dropout!r}, but must be a bool: the rates are the model's"
            )
        if outputs is not None and not callable(outputs):
            raise TypeError(f"outputs is {outputs!r}, but must be a function of the model's result")
        inputs = Inputs(x)
        check_modules(model, dropout)
        # With the prefix, no parameter can have the name of an input.
        parameters = dict(model.named_parameters("model"))
        originals = parameters | dict(model.named_buffers("model"))
        means = {name: _widened(t) for name, t in (originals | inputs.tensors).items()}
        given = [(label, f"model.{n}", std) for label, n, std in weight_noises(model, weight_std)]
        for label, name, std in inputs.stds(input_std):
            if isinstance(std, Noise):
                raise TypeError(f"{label} is a {type(std).__name__}, which is only for weight_std")
            given.append((label, name, std))
        noises = {
            name: checked_noise(label, noise, name.removeprefix("model."), means[name])
            for label, name, noise in given
        }
        check_values([(label, noises[name]) for label, name, _ in given])
        kinds = frozenset(map(type, model.modules()))
        model, outputs = copied(model, outputs or main_output, lambda tensor: tensor)
        exact = frozenset(parameters.keys() - noises)
        return cls(model, outputs, dropout, inputs, originals, exact, kinds, means, noises)

    def sparing_copies(self) -> Self:
        """Its calls get the large parameters themselves, and may raise `WritesToParameter`.

        Those must be as a copy would be: dense, and alone in their storage.
        """
        if self._has(torch.jit.ScriptModule):  # whose writes no mode sees
            return self
        large = {
            name: self.means[name]
            for name, tensor in self.originals.items()
            if type(tensor) is nn.Parameter and tensor.numel() >= _LARGE
        }
        users = Counter(map(storage_of, large.values()))
        names = frozenset(
            name
            for name, mean in large.items()
            if mean.layout == torch.strided
            and mean.is_contiguous()
            and not mean.is_inference()
            and mean.nbytes == mean.untyped_storage().nbytes()
            and users[storage_of(mean)] == 1
        )
        return replace(self, not_copied=names)

    def _has(self, kind: type) -> bool:
        return any(issubclass(each, kind) for each in self.kinds)

    @property
    def tensors(self) -> list[Tensor]:
        of_noises = [tensor for noise in self.noises.values() for tensor in noise.tensors.values()]
        return [*self.means.values(), *of_noises]

    def own(self, name: str) -> Tensor:
        """A tensor with this mean, for a model that may write to it."""
        mean = self.means[name]
        return mean.view_as(mean) if name in self.not_copied else mean.clone()

    def with_tensors(self, tensors: list[Tensor]) -> Self:
        """With these in place of `tensors`, and its `own` exact parameters, which calls share."""
        rest = iter(tensors)
        new = replace(self, means={name: next(rest) for name in self.means})
        new.means.update({name: new.own(name) for name in self.exact_parameters})
        return replace(new, noises={n: each.with_tensors(rest) for n, each in self.noises.items()})

    def detached(self) -> Self:
        return self.with_tensors([tensor.detach() for tensor in self.tensors])

    def without(self, names: Collection[str]) -> Self:
        """With no noise on these parameters."""
        return replace(self, noises={n: each for n, each in self.noises.items() if n not in names})

    def empty_shared(self) -> Tensor:
        """Room for the normals that every `Factor` shares."""
        for name, noise in self.noises.items():
            if noise.shared_size:
                return self.means[name].new_empty(noise.shared_size)
        return torch.empty(0, device="cpu")

    def no_changes(self) -> Tensors:
        """What `Draws.stacked` gives for no draws."""
        changes = {
            name: self.means[name].new_empty(0, *noise.coordinates(self.means[name]))
            for name, noise in self.noises.items()
        }
        return changes | {SHARED: self.empty_shared()[None][:0]}

    def progress(self, title: str, total: int) -> AbstractContextManager[Callable[[float], None]]:
        return late_progress(title, total, self.shows_progress)

    @property
    def rows(self) -> int:
        """The first dimension of the first input that has one: the batch, in most models."""
        inputs = (self.means[name] for name in self.inputs.tensors)
        return next((len(tensor) for tensor in inputs if tensor.dim() > 0), 1)

    def is_batched(self, name: str) -> bool:
        return name in self.inputs.tensors and self.means[name].shape[:1] == (self.rows,)

    def part(self, rows: slice | list[int]) -> Self:
        """With these rows of each input that has as many as the first."""
        if rows == slice(None):
            return self
        means, noises = dict(self.means), dict(self.noises)
        for name in filter(self.is_batched, self.inputs.tensors):
            if name in noises:
                noises[name] = Independent(noises[name].tensors["std"].expand_as(means[name])[rows])
            means[name] = means[name][rows]
        return replace(self, means=means, noises=noises)

    def part_of_changes(self, changes: Tensors, rows: slice) -> Tensors:
        """Stacked draws, for `part(rows)`."""
        return {n: each[:, rows] if self.is_batched(n) else each for n, each in changes.items()}

    def call(
        self,
        given: Tensors,
        generators: OwnGenerators | None,
        mode: TorchFunctionMode | None = None,
    ) -> tuple[Tensor, bool]:
        """The outputs [rows, ...] of a new copy of the model, and whether it applied dropout.

        It runs under `generators` and `mode`, with the tensors `given` in place of their means.
        """
        tensors = given | {
            name: mean if name in self.exact_parameters else self.own(name)
            for name, mean in self.means.items()
            if name not in given
        }
        replaced = {id(tensor): tensors[name] for name, tensor in self.originals.items()}

        def own(tensor: Tensor) -> Tensor:
            if id(tensor) in replaced:
                return replaced[id(tensor)]
            if type(tensor) is not Tensor:
                return tensor
            is_wide = self.in_float64 and tensor.is_floating_point()
            return tensor.to(torch.float64 if is_wide else widened(tensor.dtype), copy=True)

        model, outputs = copied(self.model, self.outputs, own)
        args, kwargs = self.inputs.filled(tensors)
        # Torch cannot make a tensor subclass under `generators`, so they cover the code between
        # operations only if TorchScript may draw there.
        around_each: AbstractContextManager[Any] = generators or nullcontext()
        around_all: AbstractContextManager[Any] = nullcontext()
        if self._has(torch.jit.ScriptModule):
            around_each, around_all = around_all, around_each
        like = self.tensors[0]
        read_only = [self.means[name] for name in self.not_copied]
        call_mode = CallMode(replaced, self.dropout, like, around_each, read_only, self.in_float64)
        recurrent_on_gpu = like.is_cuda and self._has(nn.RNNBase)
        with traceable(recurrent_on_gpu), around_all, mode or nullcontext(), call_mode:
            result = outputs(model(*args, **kwargs))
        if not isinstance(result, Tensor):
            found = f"a {type(result).__name__}"
        elif result.dim() == 0 or not result.is_floating_point():
            found = f"a tensor of shape {tuple(result.shape)} and dtype {result.dtype}"
        else:
            return _widened(result), call_mode.met_dropout
        raise ValueError(
            f"the outputs are {found}, but must be a floating-point tensor [examples, q]: "
            "pass `outputs`, a function from the model's result to that"
        )
