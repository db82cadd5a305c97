"""Records which rows a network was trained on, and how many priors it was picked from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._migrations import old_state
from widegauss._utils import checks
from widegauss.data.examples import EXACT, Examples
from widegauss.data.unseen import SeenRows, earlier_copies, numbered
from widegauss.nn.gaussian import Gaussian

_KEY_SIZE = 3
_LAYOUT = -2  # the first number of the saved record


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _tables(state: Tensor, widths: Sequence[int]) -> tuple[list[Tensor], int]:
    """Undoes `Provenance.packed`."""
    lengths, rest = state[: len(widths)].tolist(), state[len(widths) :]
    sizes = [rows * width for rows, width in zip(lengths, widths, strict=True)]
    *tables, digits = rest.split([*sizes, len(rest) - sum(sizes)])
    shaped = [table.reshape(-1, width) for table, width in zip(tables, widths, strict=True)]
    return shaped, int.from_bytes(bytes(digits.tolist()), "little")


def joined(first: Tensor, second: Tensor) -> Tensor:
    """The keys of `first`, then those of `second` that go beyond them."""
    (_, numbers), (in_first, in_second) = numbered(first[:, EXACT], second[:, EXACT])
    return torch.cat([first, second[earlier_copies(numbers, in_second) >= in_first[numbers]]])


class Provenance(nn.Module):
    """The record. It travels in the state_dict as one tensor; `Prior` ties it to the weights.

    Rows are known by `Examples.row_keys`. `seen` are the prior's, `held_out` the rest of their
    sample, and `trained` those that `fit` gave the posterior.

    A network from an earlier format had more in its record, and so another hash. `former_hashes`
    maps its hash as it was loaded to that one, by which its certificates know it.
    """

    def __init__(self, gaussians: Sequence[Gaussian] = ()) -> None:
        super().__init__()
        self.gaussians = list(gaussians)  # each keeps a copy of `prior_choices`
        self._choices = 1
        self.former_hashes: dict[str, str] = {}
        self.forget_rows()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_state.of_provenance(state))

    def forget_rows(self) -> None:
        self.seen = self.held_out = self.trained = _integers([]).reshape(0, _KEY_SIZE)
        self.head_was_learned = True  # False where a new head stands on a body that saw the rows

    def record(self, seen: Examples, held_out: Examples | None) -> None:
        self.seen = seen.row_keys
        if held_out is not None:
            self.held_out = held_out.row_keys

    def record_training(self, examples: Examples) -> None:
        self.trained = joined(self.trained, examples.row_keys)

    @property
    def prior_choices(self) -> int:
        """The size of the family that the prior, or any tensor of it, was picked from."""
        # A tensor's copy is rounded up, and so counts only if it is more than that explains.
        carried = max((tensor.choices for tensor in self.gaussians), default=1)
        return carried if carried > self._choices + (self._choices >> 60) else self._choices

    @prior_choices.setter
    def prior_choices(self, count: int) -> None:
        self._choices = checks.integer("prior_choices", count)
        for tensor in self.gaussians:
            tensor.choices = self._choices

    def fingerprint(self) -> Tensor | None:
        """A hash of the seen rows, in any order. A tensor that saw them has it in its seal."""
        return self.seen[:, :EXACT].sum(0) if len(self.seen) else None

    def rows(self) -> SeenRows:
        return SeenRows(self.seen, self.held_out)

    def packed(self, tables: Sequence[Tensor]) -> Tensor:
        """The tables' lengths, their rows, then `prior_choices` in base 256."""
        digits = self._choices.to_bytes(self._choices.bit_length() // 8 + 1, "little")
        lengths = _integers([len(table) for table in tables])
        return torch.cat([lengths, *(table.flatten() for table in tables), _integers(list(digits))])

    def as_tensor(self) -> Tensor:
        """The part of the record that a network's hash covers. Its fourth table is always empty."""
        tables = self.packed([self.seen, self.held_out, self.trained, self.seen[:0]])
        return torch.cat([_integers([_LAYOUT, self.head_was_learned]), tables])

    def known_as(self, weights_hash: str) -> str:
        return self.former_hashes.get(weights_hash, weights_hash)

    def get_extra_state(self) -> Tensor:
        return old_state.with_former_hashes(self.as_tensor(), self.former_hashes)

    def set_extra_state(self, state: Tensor) -> None:
        state = old_state.of_record(self, state.cpu().clone())
        self.head_was_learned = bool(state[1])
        tables, self._choices = _tables(state[2:], [_KEY_SIZE] * 4)
        self.seen, self.held_out, self.trained, _ = tables
