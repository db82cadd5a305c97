"""Reads the records of rows of formats 1 to 4, which hold a hash and the label of each row.

Formats 1 to 3 also hold projections of some rows. Each function gives the attributes of today's
`Provenance`. The old record stays among them, as `PENDING`, until `old_hashes` has used it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from widegauss.data.row_record import RowRecord
from widegauss.data.row_sets import NO_KEYS
from widegauss.data.unseen import with_training

PENDING = "old_record"
_FORMAT2, _HAS_FORMER_HASHES = -2, -3  # a record's first number; in format 1 it is a length
_PROJECTIONS = 16  # for each row


@dataclass(frozen=True)
class OldRecord:
    head_was_learned: bool = True
    choices: int = 1
    seen: Tensor = NO_KEYS
    held_out: Tensor = NO_KEYS
    trained: Tensor = NO_KEYS
    projections: Tensor = NO_KEYS
    former_hashes: dict[str, str] = field(default_factory=dict)  # from format 4's to earlier ones

    def _packed(self, *tables: Tensor) -> Tensor:
        """The tables' lengths, their rows, then the count of choices in base 256."""
        digits = self.choices.to_bytes(self.choices.bit_length() // 8 + 1, "little")
        lengths = NO_KEYS.new_tensor([len(table) for table in tables])
        rows = (table.flatten() for table in tables)
        return torch.cat([lengths, *rows, NO_KEYS.new_tensor(list(digits))])

    def as_format1(self) -> Tensor:
        return self._packed(self.seen[:, :2], self.held_out[:, :2], self.projections)

    def as_format2(self) -> Tensor:
        """As formats 2 to 4 hashed it."""
        tables = self._packed(self.seen, self.held_out, self.trained, self.projections)
        return torch.cat([NO_KEYS.new_tensor([_FORMAT2, self.head_was_learned]), tables])

    def fingerprint(self) -> Tensor | None:
        return self.seen[:, :2].sum(0) if len(self.seen) else None

    def attributes(self) -> dict[str, Any]:
        return {
            "rows": with_training(RowRecord.of(self.seen, self.held_out), self.trained),
            "head_was_learned": self.head_was_learned,
            "_choices": self.choices,
            "former_hashes": {},
            PENDING: self,
        }


def is_format1(record: Tensor) -> bool:
    return record.dtype != torch.uint8 and bool(record[0] >= 0)


def _with_exact_keys(keys: Tensor) -> Tensor:
    """Format 1 knows a row by its float32 values and its label only."""
    return keys[:, [0, 1, 0]]


def _unpacked(record: Tensor, widths: list[int]) -> tuple[list[Tensor], int]:
    lengths, rest = record[: len(widths)].tolist(), record[len(widths) :]
    sizes = [rows * width for rows, width in zip(lengths, widths, strict=True)]
    *tables, digits = rest.split([*sizes, len(rest) - sum(sizes)])
    shaped = [table.reshape(-1, width).clone() for table, width in zip(tables, widths, strict=True)]
    return shaped, int.from_bytes(bytes(digits.tolist()), "little")


def read(record: Tensor) -> OldRecord:
    """From a file or a state dictionary."""
    if is_format1(record):
        (seen, held_out, projections), choices = _unpacked(record, [2, 2, _PROJECTIONS])
        seen, held_out = _with_exact_keys(seen), _with_exact_keys(held_out)
        return OldRecord(True, choices, seen, held_out, NO_KEYS, projections)
    former = {}
    if record[0] == _HAS_FORMER_HASHES:
        end = 2 + int(record[1])
        hashes = [bytes(each).hex() for each in record[2:end].reshape(-1, 32).tolist()]
        former, record = dict(zip(hashes[::2], hashes[1::2], strict=True)), record[end:]
    (seen, held_out, trained, projections), choices = _unpacked(record[2:], [3, 3, 3, _PROJECTIONS])
    return OldRecord(bool(record[1]), choices, seen, held_out, trained, projections, former)


def of_tensor(record: Tensor) -> dict[str, Any]:
    return read(record).attributes()


def of_pickle(state: dict[str, Any]) -> dict[str, Any]:
    if "seen" not in state:
        return state
    state = dict(state)
    seen, held_out = state.pop("seen"), state.pop("held_out")
    if "prior_choices" in state:  # format 1
        seen, held_out = _with_exact_keys(seen), _with_exact_keys(held_out)
        state["_choices"] = state.pop("prior_choices")
    old = OldRecord(
        state.get("head_was_learned", True),
        state["_choices"],
        seen,
        held_out,
        state.pop("trained", NO_KEYS),
        state.pop("sketches", NO_KEYS),
        state.get("former_hashes", {}),
    )
    state.setdefault("gaussians", state.pop("carriers", []))
    return state | old.attributes()
