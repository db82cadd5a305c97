"""Which rows a network has met, and how they are found again once it has been stored."""

import base64
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from widegauss.data.row_sets import RowSet, digest_of, hashed_bytes, sorting_order

_SETS = ("seen", "held_out", "trained")


def _masked(sides: np.ndarray, sample: Tensor) -> np.ndarray:
    """Its own inverse. Plain bits would show runs of equal rows, and where one was added."""
    return np.asarray(sides ^ np.frombuffer(hashed_bytes("sides", sample, len(sides)), np.uint8))


@dataclass(frozen=True)
class StoredSplit:
    """One bit for each row of a whole sample: whether the prior saw it."""

    count: int
    digest: str
    sides: str  # in base 64, in the order of the sorted keys

    @classmethod
    def of(cls, seen: Tensor, rest: Tensor) -> Self:
        sample = torch.cat([seen, rest])
        sides = _masked(np.packbits(sorting_order(sample) < len(seen)), sample)
        return cls(len(sample), digest_of(sample), base64.b64encode(sides.tobytes()).decode())

    def parts(self, sample: Tensor) -> list[Tensor]:
        """The keys of the seen rows and of the rest, or nothing if this is another sample."""
        if len(sample) != self.count or digest_of(sample) != self.digest:
            return []
        sides = _masked(np.frombuffer(base64.b64decode(self.sides), np.uint8), sample)
        was_seen = torch.from_numpy(np.unpackbits(sides, count=self.count).astype(bool))
        ordered = sample[torch.from_numpy(sorting_order(sample))]
        return [ordered[was_seen], ordered[~was_seen]]


@dataclass(frozen=True)
class RowRecord:
    seen: RowSet = field(default_factory=RowSet)  # by the prior
    held_out: RowSet = field(default_factory=RowSet)  # the rest of their sample, if it is known
    trained: RowSet = field(default_factory=RowSet)  # the others that `fit` gave the posterior
    splits: tuple[StoredSplit, ...] = ()  # of each sample that is known to hold the seen rows

    @classmethod
    def of(cls, seen: Tensor, held_out: Tensor) -> "RowRecord":
        return cls(RowSet.of(seen), RowSet.of(held_out)).with_split(seen, held_out)

    def with_split(self, seen: Tensor, rest: Tensor) -> "RowRecord":
        if not len(seen) or not len(rest):
            return self
        split = StoredSplit.of(seen, rest)
        return self if split in self.splits else replace(self, splits=(*self.splits, split))

    def sets(self) -> dict[str, RowSet]:
        return {name: getattr(self, name) for name in _SETS}

    def _candidates(self, keys: Tensor) -> Iterator[Tensor]:
        """A part or a whole sample may be all the given rows, or the first or last of them."""
        counts = {part.count for rows in self.sets().values() for part in rows.without_keys}
        for count in counts | {split.count for split in self.splits}:
            ends = [keys[:count], keys[-count:]] if count < len(keys) else [keys]
            for end in ends:
                yield end
                for split in self.splits:
                    yield from split.parts(end)

    def recognising(self, keys: Tensor) -> "RowRecord":
        """With the keys of all the loaded parts that can be found among these rows."""
        if not any(rows.without_keys for rows in self.sets().values()):
            return self
        candidates = list(self._candidates(keys))
        found = {name: rows.recognising(candidates) for name, rows in self.sets().items()}
        return RowRecord(**found, splits=self.splits)

    def with_keys_of(self, other: "RowRecord") -> "RowRecord":
        found = {name: rows.with_keys_of(other.sets()[name]) for name, rows in self.sets().items()}
        return RowRecord(**found, splits=self.splits)

    def digests(self) -> list[list[str]]:
        """What a network's hash covers. A split only helps to find the rows that these name."""
        return [[part.exact_digest for part in rows.summaries] for rows in self.sets().values()]

    def to_json(self) -> dict[str, Any]:
        sets = {name: rows.to_json() for name, rows in self.sets().items()}
        return {**sets, "splits": [asdict(split) for split in self.splits]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        sets = {name: RowSet.from_json(stored[name]) for name in _SETS}
        return cls(**sets, splits=tuple(StoredSplit(**split) for split in stored["splits"]))
