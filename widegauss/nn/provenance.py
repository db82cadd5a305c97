"""Records which rows a network was trained on, and how many priors it was picked from."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._migrations import old_records
from widegauss._utils import checks
from widegauss.data.row_record import RowRecord
from widegauss.nn.gaussian import Gaussian


def _as_tensor(values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(list(values), dtype=dtype, device="cpu")


class Provenance(nn.Module):
    """The record. It travels in the state_dict as one tensor; `Prior` ties it to the weights.

    A network from an earlier format had more in its record, and so another hash. `former_hashes`
    maps its hash as it was loaded to that one, by which its certificates know it.
    """

    def __init__(self, gaussians: Sequence[Gaussian] = ()) -> None:
        super().__init__()
        self.gaussians = list(gaussians)  # each keeps a copy of `prior_choices`
        self._choices = 1
        self.former_hashes: dict[str, str] = {}
        self.forget_rows()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != old_records.PENDING}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_records.of_pickle(state))

    def forget_rows(self) -> None:
        self.rows = RowRecord()
        self.head_was_learned = True  # False where a new head stands on a body that saw the rows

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

    def copy_from(self, other: "Provenance") -> None:
        self.rows, self._choices = other.rows, other._choices
        self.head_was_learned = other.head_was_learned

    def fingerprint(self) -> Tensor | None:
        """A hash of the seen rows, in any order. A tensor that saw them has it in its seal."""
        digests = "".join(part.digest for part in self.rows.seen.summaries)
        return _as_tensor(bytes.fromhex(digests)) if digests else None

    def as_tensor(self) -> Tensor:
        """What a network's hash covers. With no rows, it is the same in every format from 2."""
        without_rows = old_records.OldRecord(self.head_was_learned, self._choices).as_format2()
        if not any(digests := self.rows.digests()):
            return without_rows
        return torch.cat([without_rows, _as_tensor([-1, *json.dumps(digests).encode()])])

    def known_as(self, weights_hash: str) -> str:
        return self.former_hashes.get(weights_hash, weights_hash)

    def get_extra_state(self) -> Tensor:
        """The bytes of a JSON object. A field that is added later needs a default."""
        stored = {
            "rows": self.rows.to_json(),
            "head_was_learned": bool(self.head_was_learned),
            "prior_choices": hex(self._choices),  # Python limits the digits of a decimal
            "former_hashes": self.former_hashes,
        }
        return torch.frombuffer(bytearray(json.dumps(stored).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Rows that are in the new record too keep their keys."""
        if state.dtype != torch.uint8:
            vars(self).update(old_records.of_tensor(state.cpu()))
            return
        stored = json.loads(state.cpu().numpy().tobytes())
        self.rows = RowRecord.from_json(stored["rows"]).with_keys_of(self.rows)
        self.head_was_learned = stored["head_was_learned"]
        self._choices = int(stored["prior_choices"], 16)
        self.former_hashes = stored["former_hashes"]
