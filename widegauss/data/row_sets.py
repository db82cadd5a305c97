"""Sets of rows, which are known by their keys in memory and only by a summary once stored.

A row's key is a hash that anyone can test a guess against, so no key is ever stored or pickled.
"""

import base64
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from widegauss.data.examples import EXACT, LABEL, ROUNDED, UNKNOWN
from widegauss.data.sketch import SECRET_BYTES, Sketch

NO_KEYS = torch.empty(0, 3, dtype=torch.int64, device="cpu")
_MIXER = 0x2545F4914F6CDD1D  # odd, so that one input with two labels gets two keys


def labelled_keys(keys: Tensor, column: int) -> Tensor:
    """One number for each row, from its input and its label."""
    return keys[:, column] + _MIXER * keys[:, LABEL]


def numbered(*samples: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Numbers the distinct values. For each sample: its rows' numbers, and each number's count."""
    values, numbers = torch.cat(samples).unique(return_inverse=True)
    parts = list(numbers.split([len(sample) for sample in samples]))
    return parts, [torch.bincount(part, minlength=len(values)) for part in parts]


def earlier_copies(numbers: Tensor, counts: Tensor) -> Tensor:
    """For each row, how many rows before it have its number."""
    order = numbers.argsort(stable=True)
    starts = counts.cumsum(0) - counts
    earlier = torch.empty_like(numbers)
    earlier[order] = torch.arange(len(numbers), device="cpu") - starts[numbers[order]]
    return earlier


def finer_than_float32(keys: Tensor) -> bool:
    return bool((keys[:, EXACT] != keys[:, ROUNDED]).any())


def rounding_merges(keys: Tensor) -> bool:
    return len(keys[:, EXACT].unique()) > len(keys[:, ROUNDED].unique())


def sorting_order(keys: Tensor) -> np.ndarray:
    """By content. Rounding the rows to float32 changes it only among rows that become equal."""
    return np.lexsort([labelled_keys(keys, column).numpy() for column in (EXACT, ROUNDED)])


def hashed_bytes(purpose: str, keys: Tensor, count: int, column: int = ROUNDED) -> bytes:
    """Bytes that only someone who has all these rows, in any order, can work out."""
    content = np.sort(labelled_keys(keys, column).numpy()).astype("<i8").tobytes()
    return hashlib.shake_256(f"{purpose}:".encode() + content).digest(count)


def digest_of(keys: Tensor, column: int = ROUNDED) -> str:
    return hashed_bytes("digest", keys, 16, column).hex()


def _union(first: Tensor, second: Tensor) -> Tensor:
    """The keys of `first`, then those of `second` that go beyond them."""
    (_, numbers), (in_first, in_second) = numbered(first[:, EXACT], second[:, EXACT])
    return torch.cat([first, second[earlier_copies(numbers, in_second) >= in_first[numbers]]])


@dataclass(frozen=True)
class Summary:
    """All that is stored of some rows."""

    count: int
    digest: str  # of their values in float32, and their labels
    exact_digest: str
    class_counts: list[list[int]]  # each label, with its number of rows
    sketch: Sketch

    @classmethod
    def of(cls, keys: Tensor) -> Self:
        labels = keys[keys[:, LABEL] >= UNKNOWN, LABEL]  # a real target's hash is never stored
        classes = torch.stack(labels.unique(return_counts=True), 1).tolist()
        # The same rows always get the same noise, so that several files cannot be averaged.
        sketch = Sketch.of(keys, hashed_bytes("noise", keys, SECRET_BYTES, EXACT))
        return cls(len(keys), digest_of(keys), digest_of(keys, EXACT), classes, sketch)

    def recognised(self, keys: Tensor) -> Tensor | None:
        """The keys of its rows, if these are those rows, exactly or in float32."""
        if len(keys) != self.count or digest_of(keys) != self.digest:
            return None
        keys = keys[torch.from_numpy(sorting_order(keys))]
        if digest_of(keys, EXACT) == self.exact_digest:
            return keys
        if self.exact_digest != self.digest and rounding_merges(keys):
            return None  # they differ in the very digits that tell them apart
        return keys[:, [ROUNDED, LABEL, ROUNDED]]

    def overlaps(self, keys: Tensor) -> bool:
        """Whether `keys` hold more of its rows than a new sample would."""
        return self.sketch.overlaps(keys, self.count)

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["sketch"]["cells"] = base64.b64encode(self.sketch.cells).decode()
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        sketch = stored["sketch"] | {"cells": base64.b64decode(stored["sketch"]["cells"])}
        fields: dict[str, Any] = stored | {"sketch": Sketch(**sketch)}
        return cls(**fields)


class RowSet:
    """The union of some parts, each with its keys or without. It never changes."""

    def __init__(self, parts: Iterable[tuple[Summary, Tensor | None]] = ()) -> None:
        distinct: dict[str, tuple[Summary, Tensor | None]] = {}
        for summary, keys in parts:
            if keys is not None or summary.exact_digest not in distinct:
                distinct[summary.exact_digest] = summary, keys
        self._parts = list(distinct.values())

    @classmethod
    def of(cls, keys: Tensor) -> Self:
        return cls([(Summary.of(keys), keys)] if len(keys) else [])

    @property
    def summaries(self) -> list[Summary]:
        return [summary for summary, _ in self._parts]

    @property
    def without_keys(self) -> list[Summary]:
        """The parts that were loaded, and have not been recognised since."""
        return [summary for summary, keys in self._parts if keys is None]

    @functools.cached_property
    def keys(self) -> Tensor:
        """`Examples.row_keys` of the other parts."""
        known = [keys for _, keys in self._parts if keys is not None]
        return functools.reduce(_union, known) if known else NO_KEYS

    def __len__(self) -> int:
        return len(self.keys) + sum(summary.count for summary in self.without_keys)

    def __or__(self, other: "RowSet") -> "RowSet":
        return RowSet([*self._parts, *other._parts])

    def extended(self, keys: Tensor) -> "RowSet":
        """With these rows too, in one part with all others that have keys."""
        loaded = RowSet((summary, None) for summary in self.without_keys)
        return loaded | RowSet.of(_union(self.keys, keys))

    def recognising(self, candidates: Iterable[Tensor]) -> "RowSet":
        """With the keys of each part that is one of these sets of keys."""
        parts = self._parts
        for candidate in candidates:
            parts = [
                (summary, summary.recognised(candidate) if keys is None else keys)
                for summary, keys in parts
            ]
        return RowSet(parts)

    def with_keys_of(self, other: "RowSet") -> "RowSet":
        return self.recognising(keys for _, keys in other._parts if keys is not None)

    def labels(self) -> Tensor:
        """Of the rows of every part, in no particular order."""
        pairs = NO_KEYS.new_tensor([pair for part in self.summaries for pair in part.class_counts])
        return torch.repeat_interleave(*pairs.reshape(-1, 2).T)

    def to_json(self) -> list[dict[str, Any]]:
        return [summary.to_json() for summary in self.summaries]

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]]) -> Self:
        return cls((Summary.from_json(summary), None) for summary in stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSet.from_json, (self.to_json(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy in memory keeps the keys
