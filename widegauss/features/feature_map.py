"""A chain of steps as a module, and its description in plain data."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from widegauss.features.contrast import Sharpen, SharpenChannels
from widegauss.features.deskew import Deskew
from widegauss.features.frequencies import LowFrequencies
from widegauss.features.gradients import OrientedGradients
from widegauss.features.scaling import Affine, Normalize, Power
from widegauss.features.step import Step, as_batch
from widegauss.nn.base import Features

_STEPS: tuple[type[Step], ...] = (
    Affine,
    Deskew,
    LowFrequencies,
    Normalize,
    OrientedGradients,
    Power,
    Sharpen,
    SharpenChannels,
)
_KINDS = {step.kind: step for step in _STEPS}
_CHUNK_VALUES = 1 << 18  # Input values in one chunk; a step may expand them tens of times.


class FeatureMap(Features):
    """Apply `steps` in order and flatten to [B, features]. It has no parameters and no state.

    Images are [B, H, W] or [B, 1, H, W]. Float64 stays so, and any other dtype becomes float32.

    >>> features = FeatureMap(Deskew(), LowFrequencies(12), Normalize())
    >>> features(torch.zeros(5, 28, 28, dtype=torch.uint8)).shape
    torch.Size([5, 143])
    """

    def __init__(self, *steps: Step) -> None:
        super().__init__()
        for index, step in enumerate(steps):
            if not isinstance(step, Step):
                raise TypeError(
                    f"steps[{index}] must be a step such as Deskew(), got {step!r}; "
                    "for a list of dicts use FeatureMap.from_specs"
                )
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        x = as_batch(x)
        if torch.compiler.is_exporting():  # a loop over chunks would fix the batch's size
            return self._transform(x)
        rows = max(1, _CHUNK_VALUES // x.shape[1:].numel())
        return torch.cat([self._transform(chunk) for chunk in torch.split(x, rows)])

    def specs(self) -> list[dict[str, Any]]:
        """One dict for each step, with its `kind` and every setting, ready for JSON."""
        return [step.spec() for step in self.steps]

    @classmethod
    def from_specs(cls, specs: Iterable[Mapping[str, Any]]) -> "FeatureMap":
        """Rebuild a map from `specs()`. A setting left out takes its default."""
        if isinstance(specs, str | Mapping) or not isinstance(specs, Iterable):
            raise TypeError(f"specs must be a list of dicts, one for each step, got {specs!r}")
        return cls(*(_build(spec, f"specs[{index}]") for index, spec in enumerate(specs)))

    def extra_repr(self) -> str:
        return "\n".join(map(repr, self.steps))

    def _transform(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x.flatten(1)


def _build(spec: Mapping[str, Any], where: str) -> Step:
    if not isinstance(spec, Mapping):
        raise TypeError(f"{where} must be a dict such as {{'kind': 'deskew'}}, got {spec!r}")
    settings = dict(spec)
    if "kind" not in settings:
        raise ValueError(f"{where} needs a 'kind', one of {', '.join(_KINDS)}; got {spec!r}")
    step = _KINDS[_known(settings.pop("kind"), list(_KINDS), f"{where}: unknown kind")]
    names = [field.name for field in fields(step)]
    for key in settings:
        _known(key, names, f"{where}: unknown {step.kind} setting")
    return step(**settings)


def _known(name: object, valid: list[str], complaint: str) -> str:
    if isinstance(name, str) and name in valid:
        return name
    nearest = difflib.get_close_matches(str(name), valid, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    raise ValueError(f"{complaint} {name!r}{hint}; choose from {', '.join(valid)}")
