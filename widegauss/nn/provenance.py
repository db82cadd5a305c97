"""What a network's prior owes to data: the rows it saw, and how many priors it was picked from."""

from collections import Counter

import torch
from torch import Tensor, nn

from widegauss.data.examples import Examples
from widegauss.nn.likeness import SKETCH_SIZE, holds_copies, sample_sketches


def _multiset(keys: Tensor) -> Counter[tuple[int, ...]]:
    return Counter(map(tuple, keys.tolist()))


def _share_inputs(a: Tensor, b: Tensor) -> bool:
    return bool(torch.isin(a[:, 0], b[:, 0]).any())


class Provenance(nn.Module):
    """Travels in the state_dict, as one tensor. Rows are known by `Examples.keys`."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = self.held_out = torch.empty(0, 2, dtype=torch.int64, device="cpu")
        self.sketches = torch.empty(0, SKETCH_SIZE, dtype=torch.int64, device="cpu")
        self.prior_choices = 1

    def record(self, seen: Examples, held_out: Examples | None) -> None:
        self.seen, self.sketches = seen.keys(), sample_sketches(seen)
        if held_out is not None:
            self.held_out = held_out.keys()

    def stamp(self) -> Tensor | None:
        """Stands for the seen rows, in any order. A prior that saw them has it in its seal."""
        return self.seen.sum(0) if len(self.seen) else None

    def get_extra_state(self) -> Tensor:
        """The lengths of the three tables, their rows, then `prior_choices` in base 256."""
        tables = self.seen, self.held_out, self.sketches
        digits = self.prior_choices.to_bytes(self.prior_choices.bit_length() // 8 + 1, "little")
        ends = [torch.tensor(list(values), device="cpu") for values in (map(len, tables), digits)]
        return torch.cat([ends[0], *(table.flatten() for table in tables), ends[1]])

    def set_extra_state(self, state: Tensor) -> None:
        widths = 2, 2, SKETCH_SIZE
        sizes = [rows * width for rows, width in zip(state[:3].tolist(), widths, strict=True)]
        *tables, digits = state[3:].cpu().clone().split([*sizes, len(state) - 3 - sum(sizes)])
        self.seen, self.held_out, self.sketches = (
            table.reshape(-1, width) for table, width in zip(tables, widths, strict=True)
        )
        self.prior_choices = int.from_bytes(bytes(digits.tolist()), "little")

    def unseen(self, examples: Examples) -> Examples:
        """The examples that a certificate may count.

        A held-out row may happen to equal a seen one, and must still count: dropping rows by
        content would leave a sample of rare cases only. So rows go only where the data is known
        to be the whole sample, one copy for each that the prior saw.
        """
        if not len(self.seen):
            return examples
        keys = examples.keys()
        given, seen, held_out = map(_multiset, (keys, self.seen, self.held_out))
        if given == held_out:
            return examples
        if not _share_inputs(keys, self.seen):
            if _share_inputs(self.held_out, self.seen) and _share_inputs(keys, self.held_out):
                raise ValueError(
                    "these examples overlap the held-out part, but lack its rows that equal ones "
                    "the prior saw: dropping rows by content makes a certificate false"
                )
            if holds_copies(examples, self.sketches):
                raise ValueError(
                    "these examples hold rounded or rescaled copies of the rows that the prior "
                    "saw: pass the same values that it was given"
                )
            return examples
        if given == seen:
            raise ValueError("the prior saw every one of these examples, so none can be certified")
        # With no record of the held-out part, an extra copy of a seen row leaves it open whether
        # this is the whole sample, or a held-out part in which rows recur.
        whole = (
            given == seen + held_out
            if held_out
            else all(given[key] == n for key, n in seen.items())
        )
        if not whole:
            raise ValueError(
                f"these {len(keys):,} examples overlap the {len(self.seen):,} that the prior saw, "
                "but are neither the original rows nor exactly the held-out part"
                + ("" if held_out else "; if rows recur, give `held_out` beside `seen`")
            )
        kept = []
        for row, key in enumerate(map(tuple, keys.tolist())):
            seen[key] -= 1
            if seen[key] < 0:
                kept.append(row)
        return examples.subset(torch.tensor(kept))
