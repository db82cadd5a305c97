"""What a network owes to data: the rows that it saw, and how many priors it was picked from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.data import overlap
from widegauss.data.examples import EXACT, ROUNDED, Examples
from widegauss.data.likeness import SKETCH_SIZE, sample_sketches
from widegauss.data.unseen import SeenRows, count_unseen
from widegauss.nn.gaussian import Gaussian

_KEY_SIZE = 3
_SECOND_LAYOUT = -2  # the first layout begins with a length


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _with_exact_column(keys: Tensor) -> Tensor:
    """Format 1 knows a row by its float32 values only."""
    return torch.cat([keys, keys[:, ROUNDED, None]], 1)


def _tables(state: Tensor, widths: Sequence[int]) -> tuple[list[Tensor], int]:
    """Undoes `Provenance._packed`."""
    lengths, rest = state[: len(widths)].tolist(), state[len(widths) :]
    sizes = [rows * width for rows, width in zip(lengths, widths, strict=True)]
    *tables, digits = rest.split([*sizes, len(rest) - sum(sizes)])
    shaped = [table.reshape(-1, width) for table, width in zip(tables, widths, strict=True)]
    return shaped, int.from_bytes(bytes(digits.tolist()), "little")


def joined(first: Tensor, second: Tensor) -> Tensor:
    """The keys of `first`, then those of `second` that go beyond them."""
    (_, numbers), (in_first, in_second) = overlap.numbered(first[:, EXACT], second[:, EXACT])
    return torch.cat(
        [first, second[overlap.earlier_copies(numbers, in_second) >= in_first[numbers]]]
    )


class Provenance(nn.Module):
    """The record. It travels in the state_dict as one tensor; `Prior` ties it to the weights.

    Rows are known by `Examples.row_keys`. `seen` are the prior's, `held_out` the rest of their
    sample, and `trained` those that `fit` gave the posterior.
    """

    def __init__(self, carriers: Sequence[Gaussian] = ()) -> None:
        super().__init__()
        self.carriers = list(carriers)  # each keeps a copy of `prior_choices`
        self._choices = 1
        self.forget_rows()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "prior_choices" in state:  # pickled in format 1
            state = {**vars(Provenance()), **state}
            state["_choices"] = state.pop("prior_choices")
            state |= {name: _with_exact_column(state[name]) for name in ("seen", "held_out")}
        super().__setstate__(state)

    def forget_rows(self) -> None:
        self.seen = self.held_out = self.trained = _integers([]).reshape(0, _KEY_SIZE)
        self.sketches = _integers([]).reshape(0, SKETCH_SIZE)
        self.head_was_learned = True  # False where a new head stands on a body that saw the rows

    def record(self, seen: Examples, held_out: Examples | None) -> None:
        self.seen, self.sketches = seen.row_keys, sample_sketches(seen)
        if held_out is not None:
            self.held_out = held_out.row_keys

    def record_training(self, examples: Examples) -> None:
        self.trained = joined(self.trained, examples.row_keys)

    @property
    def prior_choices(self) -> int:
        """The size of the family that the prior, or any tensor of it, was picked from."""
        # A tensor's copy is rounded up, and so counts only if it is more than that explains.
        carried = max((tensor.choices for tensor in self.carriers), default=1)
        return carried if carried > self._choices + (self._choices >> 60) else self._choices

    @prior_choices.setter
    def prior_choices(self, count: int) -> None:
        self._choices = checks.whole("prior_choices", count)
        for tensor in self.carriers:
            tensor.choices = self._choices

    def stamp(self) -> Tensor | None:
        """Stands for the seen rows, in any order. A tensor that saw them has it in its seal."""
        return self.seen[:, :EXACT].sum(0) if len(self.seen) else None

    def rows(self) -> SeenRows:
        return SeenRows(self.seen, self.held_out, self.sketches)

    def unseen(self, examples: Examples) -> Examples:
        """The examples that a certificate may count, were there no feature map."""
        return count_unseen(examples, self.rows()).examples

    def _packed(self, tables: Sequence[Tensor]) -> Tensor:
        """The tables' lengths, their rows, then `prior_choices` in base 256."""
        digits = self._choices.to_bytes(self._choices.bit_length() // 8 + 1, "little")
        lengths = _integers([len(table) for table in tables])
        return torch.cat([lengths, *(table.flatten() for table in tables), _integers(list(digits))])

    def first_layout(self) -> Tensor:
        """What format 1 holds of the record. It must never change."""
        return self._packed([self.seen[:, :EXACT], self.held_out[:, :EXACT], self.sketches])

    @staticmethod
    def is_first_layout(state: Tensor) -> bool:
        return bool(state[0] != _SECOND_LAYOUT)

    def get_extra_state(self) -> Tensor:
        tables = self._packed([self.seen, self.held_out, self.trained, self.sketches])
        return torch.cat([_integers([_SECOND_LAYOUT, self.head_was_learned]), tables])

    def set_extra_state(self, state: Tensor) -> None:
        state = state.cpu().clone()
        self.forget_rows()
        if not self.is_first_layout(state):
            self.head_was_learned = bool(state[1])
            tables, self._choices = _tables(state[2:], [_KEY_SIZE] * 3 + [SKETCH_SIZE])
            self.seen, self.held_out, self.trained, self.sketches = tables
        else:
            (seen, held_out, self.sketches), self._choices = _tables(state, [2, 2, SKETCH_SIZE])
            self.seen, self.held_out = _with_exact_column(seen), _with_exact_column(held_out)
