"""The state of `fit` between two epochs, and what a run must share with it to go on from it."""

import dataclasses
import functools
import hashlib
import inspect
import math
from pathlib import Path
from typing import Any

from torch import nn

from widegauss._migrations import old_files
from widegauss._utils import files
from widegauss._utils.hashing import hash_tensors
from widegauss._utils.writing import StrPath
from widegauss.training.batches import Batches
from widegauss.training.step import TrainingStep

FORMAT_VERSION = 4
History = list[dict[str, float]]


def _settings_among(values: Any) -> list[float]:
    """Whole numbers are left out, since they are as often counters as settings."""
    return [value for value in values if isinstance(value, float) and math.isfinite(value)]


def _identity(augment: Any) -> str:
    """Text that is the same in another process, and differs with the code or its settings."""
    if isinstance(augment, functools.partial):
        given = [*augment.args, *sorted(augment.keywords.items())]
        return f"{_identity(augment.func)} {[_identity(value) for value in given]}"
    if inspect.ismethod(augment):
        return f"{_identity(augment.__func__)} {_identity(augment.__self__)}"
    if inspect.isfunction(augment):
        code, outer = augment.__code__, inspect.getclosurevars(augment)
        literals = [value for value in code.co_consts if isinstance(value, int | float | str)]
        settings = _settings_among([*outer.nonlocals.values(), *outer.globals.values()])
        defaults = [_identity(value) for value in augment.__defaults__ or ()]
        return repr((code.co_code, code.co_names, literals, settings, defaults))
    if " at 0x" not in repr(augment):
        return repr(augment)
    return (
        f"{type(augment).__qualname__} {_settings_among(getattr(augment, '__dict__', {}).values())}"
    )


def _data(batches: Batches, repeatable: bool) -> list[str | None]:
    """A data set that augments can be known only by its labels."""
    examples, weights, loader = batches.examples, batches.weights, batches.loader
    sampler = None if loader is None else getattr(loader.batch_sampler, "sampler", loader.sampler)
    return [
        examples.sha256() if repeatable else hash_tensors({"labels": examples.labels()}),
        None if weights is None else hash_tensors({"weights": weights}),
        None if sampler is None else type(sampler).__name__,
    ]


@dataclasses.dataclass
class Checkpoint:
    """Made before the first step. `trained` holds every parameter that the step moves."""

    path: StrPath
    trained: nn.Module
    step: TrainingStep
    batches: Batches
    settings: list[Any]
    repeatable: bool

    def __post_init__(self) -> None:
        self.task = {
            "data, labels, their order or their weights": _data(self.batches, self.repeatable),
            "augmentation": hashlib.sha256(_identity(self.batches.augment).encode()).hexdigest(),
            "starting weights": self.step.network.weights_hash(),
            "settings": self.settings,
            "covariance": self.step.covariance,
        }

    def write(self, history: History) -> None:
        tensors = {
            f"parameter/{name}": value.data
            for name, value in self.trained.named_parameters()
            if value.requires_grad
        }
        tensors |= {f"adam/{name}": value for name, value in self.step.optimiser.state().items()}
        header = {"task": self.task, "history": history}
        files.write_tensors(self.path, "checkpoint", FORMAT_VERSION, tensors, header)

    def restore(self) -> History:
        """Loads the file, if there is one, and returns its history."""
        if not Path(self.path).exists():
            return []
        tensors, header, version = files.read_tensors(self.path, "checkpoint", FORMAT_VERSION)
        net = self.step.network
        task = old_files.checkpoint_task(self.task, header, tensors, version, net, self.batches)
        if changed := [key for key, value in task.items() if header["task"].get(key) != value]:
            raise ValueError(f"{self.path} comes from a run that differs in: {'; '.join(changed)}")
        state = {}
        for name, value in tensors.items():
            kind, _, rest = name.partition("/")
            if kind == "parameter":
                self.trained.get_parameter(rest).data.copy_(value)
            else:
                state[rest] = value
        self.step.optimiser.load_state(state)
        return list(header["history"])
