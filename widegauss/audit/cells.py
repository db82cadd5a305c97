"""What the detectors look at, which is a table of bounded size, and what they give back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from widegauss.data.examples import EXACT, Examples
from widegauss.data.row_sets import labelled_keys

MOST_CELLS, _MOST_COLUMNS = 2**21, 128
_BLOCKS = 16  # of consecutive rows, where there are too many for all
_FETCHED_ROWS = 64
_FEWEST_STEPS = 40  # drawn numbers this dense would tie about 20 times
_DEVIATIONS = 6  # chance reaches so many about once in 1e9 tries


@dataclass(frozen=True)
class Sign:
    evidence: str  # a sentence for the certificate, so it quotes no cell
    cure: str


@dataclass(frozen=True)
class Cells:
    """Some rows, and some of the columns that vary. Empty cells are infinite."""

    values: np.ndarray  # [rows, columns]
    labels: np.ndarray
    keys: np.ndarray  # a hash of each whole row
    names: list[str]  # of the columns, as a message shows them

    @classmethod
    def of(cls, examples: Examples, names: Sequence[str] | None, *, in_order: bool = False) -> Self:
        """Unless `in_order`, rows are picked and sorted by their hash, whatever their order."""
        width = examples[0][0].numel()
        columns = np.linspace(0, width - 1, min(width, _MOST_COLUMNS)).round().astype(np.int64)
        rows, length = np.arange(len(examples)), MOST_CELLS // max(1, len(columns)) // _BLOCKS
        if not in_order:
            rows = labelled_keys(examples.row_keys, EXACT).numpy().argsort()[: _BLOCKS * length]
        elif len(rows) > _BLOCKS * length:
            rows = np.concatenate([block[:length] for block in np.array_split(rows, _BLOCKS)])
        numbers = torch.from_numpy(rows)
        parts = numbers.split(max(_FETCHED_ROWS, MOST_CELLS // max(1, width)))
        batches = (examples.fetch(part)[0].cpu().flatten(1) for part in parts)
        values = np.concatenate([x.double().numpy()[:, columns] for x in batches])
        values[np.isnan(values)] = np.inf
        varies = (values != values[0]).any(0)
        shown = [str(place) if names is None else repr(names[place]) for place in columns[varies]]
        keys = examples.row_keys[numbers, EXACT].numpy()
        return cls(values[:, varies], examples.labels()[numbers].numpy(), keys, shown)

    @functools.cached_property
    def _distinct(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return [np.unique(x, return_inverse=True, return_counts=True) for x in self.values.T]

    @functools.cached_property
    def value_counts(self) -> list[np.ndarray]:
        """For each column, how often each of its values occurs, from the least value up."""
        return [counts for _, _, counts in self._distinct]

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """[rows, columns], from 0 to 1. Equal values share their mean rank."""
        ranks = [(counts.cumsum() - counts / 2)[places] for _, places, counts in self._distinct]
        return np.stack(ranks, 1) / len(self.labels)

    @functools.cached_property
    def counters(self) -> list[int]:
        """The columns that number the rows: evenly spaced values, of which almost none recur."""
        found = []
        for column, (values, _, counts) in enumerate(self._distinct):
            finite = np.isfinite(values)
            gaps, ties = np.diff(values[finite]), (counts[finite] - 1).sum()
            steps = np.isclose(gaps, gaps.min(initial=np.inf), rtol=1e-3, atol=0).sum()
            if steps >= max(_FEWEST_STEPS, 20 * ties):
                found.append(column)
        return found

    def columns_with(self, fewest_values: int) -> list[int]:
        """Those that have so many distinct values, but for the counters."""
        found = [i for i, counts in enumerate(self.value_counts) if len(counts) >= fewest_values]
        return [column for column in found if column not in self.counters]

    def classes(self) -> list[np.ndarray]:
        """The rows of each class, in their order."""
        rows = self.labels.argsort(kind="stable")
        return np.split(rows, np.flatnonzero(np.diff(self.labels[rows])) + 1)

    @functools.cached_property
    def chance_of_two_labels(self) -> float:
        """For a random pair of rows."""
        shares = np.unique(self.labels, return_counts=True)[1] / len(self.labels)
        return 1 - float(shares @ shares)

    def share_labels(self, first: np.ndarray, second: np.ndarray, most: float) -> bool:
        """Whether these pairs differ in label under `most` times as often as random pairs."""
        expected = len(first) * self.chance_of_two_labels
        found = (self.labels[first] != self.labels[second]).sum()
        return bool(found < most * expected and is_far_below(found, expected, expected))


def is_far_below(found: Any, expected: Any, variance: Any) -> Any:
    """For numbers or arrays."""
    return expected - found > _DEVIATIONS * variance**0.5
