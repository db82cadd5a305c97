"""The outcome of a check: each example's way to its answer, and that answer's estimated errors."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

CLOSED, CORRECTED, DRAWN = range(3)
WAY_NAMES = ("closed form", "corrected", "draws")


class Verdict(NamedTuple):
    """As a `Report`, with a row for each example that the check saw."""

    ways: Tensor
    pairs: int
    mean_error: Tensor
    variance_error: Tensor
    obstacle: str | None = None
    kept: Tensor | None = None  # [B, q]: outputs that keep their closed form in any way, if some do

    @classmethod
    def unchecked(cls, outputs: Tensor, way: int = CLOSED) -> Self:
        unknown = torch.full((len(outputs),), torch.nan, device=outputs.device)
        return cls(torch.full_like(unknown, way, dtype=torch.long), 0, unknown, unknown)

    @property
    def needs_closed_form(self) -> bool:
        return self.kept is not None or bool((self.ways != DRAWN).any()) or len(self.ways) == 0
