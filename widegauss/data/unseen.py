"""Which examples a certificate may count, given the rows that a prior saw, and on what evidence.

A held-out row may happen to equal a seen one, and must still count: dropping rows by content would
leave a sample of rare cases only. So rows go only where the data is known to be the whole sample,
one copy for each that the prior saw.

This rule is exact, and part of the certificates' format: `verify` applies it again, so it must
never change. Guesses belong in `audit`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from widegauss.data.examples import EXACT, LABEL, ROUNDED, Examples, row_numbers

_MIXER = 0x2545F4914F6CDD1D  # odd, so that one input with two labels gets two keys


class Evidence(StrEnum):
    """Why the counted rows are taken to be new. Certificates store these strings."""

    NOTHING_SEEN = "nothing_seen"
    REMOVED = "seen_rows_removed"
    HELD_OUT = "held_out_part"
    DECLARED = "declared"


@dataclass(frozen=True)
class SeenRows:
    """`Examples.row_keys` of the rows that were seen and of the rest of their sample, if known."""

    seen: Tensor
    held_out: Tensor


@dataclass(frozen=True)
class Counted:
    """The examples that a certificate may count, and why."""

    examples: Examples
    evidence: Evidence
    record: SeenRows | None = None  # what they were compared with
    forms: tuple[Examples, ...] = ()  # them, in each form in which the record may hold rows
    removed: Examples | None = None  # the seen rows, if they were found and taken out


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


def share_rows(first: Tensor, second: Tensor) -> bool:
    return bool(torch.isin(first, second).any())


def labelled_keys(keys: Tensor, column: int) -> Tensor:
    """One number for each row, from its input and its label."""
    return keys[:, column] + _MIXER * keys[:, LABEL]


def _finer_than_float32(keys: Tensor) -> bool:
    return bool((keys[:, EXACT] != keys[:, ROUNDED]).any())


def compared_column(keys: Tensor, record: SeenRows) -> int:
    """Rows are compared exactly, unless one side has been rounded to float32."""
    both = _finer_than_float32(keys) and _finer_than_float32(record.seen)
    return EXACT if both else ROUNDED


def _rounding_merges(keys: Tensor) -> bool:
    return len(keys[:, EXACT].unique()) > len(keys[:, ROUNDED].unique())


def _recognise(keys: Tensor, record: SeenRows, column: int) -> tuple[Evidence, Tensor] | None:
    """If these are the held-out part or the whole sample: which, and the rows to count."""
    tables = [labelled_keys(table, column) for table in (keys, record.seen, record.held_out)]
    (numbers, _, _), (given, seen, held_out) = numbered(*tables)
    if torch.equal(given, seen):
        raise ValueError("the prior saw every one of these examples, so none can be certified")
    if torch.equal(given, held_out):
        return Evidence.HELD_OUT, row_numbers(len(keys))
    if len(record.held_out):
        whole = torch.equal(given, seen + held_out)
    else:  # an extra copy of a seen row could as well mean a held-out part in which rows recur
        whole = torch.equal(given[seen > 0], seen[seen > 0])
    if not whole:
        return None
    undecided = ((seen > 0) & (seen < given))[numbers]
    if column == ROUNDED and _rounding_merges(keys[undecided]):
        return None  # float32 cannot say which of these rows were the seen ones
    return Evidence.REMOVED, (earlier_copies(numbers, given) >= seen[numbers]).nonzero()[:, 0]


def _evidence(keys: Tensor, record: SeenRows) -> tuple[Evidence, Tensor] | None:
    if compared_column(keys, record) == EXACT:
        found = _recognise(keys, record, EXACT)
        if found is not None or _rounding_merges(keys):
            return found
    return _recognise(keys, record, ROUNDED)


def _refuse_equal_rows(keys: Tensor, record: SeenRows) -> None:
    column = compared_column(keys, record)
    given, seen, held_out = (table[:, column] for table in (keys, record.seen, record.held_out))
    if share_rows(given, seen):
        advice = "" if len(held_out) else " If rows recur, give `held_out` beside `seen`."
        raise ValueError(
            f"these {len(given):,} examples overlap the {len(seen):,} that the prior saw, but are "
            f"neither the original rows nor exactly the held-out part.{advice} If they are new "
            "rows, of which some happen to equal old ones, pass fresh=True"
        )


def count_unseen(
    examples: Examples,
    record: SeenRows,
    *,
    features: Callable[[Tensor], Tensor] | None = None,
    fresh: bool = False,
) -> Counted:
    """`fresh` admits new rows that equal seen ones. Seen rows may have been through `features`."""
    if not len(record.seen):
        return Counted(examples, Evidence.NOTHING_SEEN)
    forms = [examples]
    if features is not None:
        forms.append(examples.mapped(lambda x, y: (features(x.cpu()), y)))
    evidence, kept = Evidence.DECLARED, row_numbers(len(examples))
    for form in forms:
        if found := _evidence(form.row_keys, record):
            evidence, kept = found
            if evidence == Evidence.REMOVED:  # so this is the form in which they were recorded
                forms = [form]
            break
    if evidence == Evidence.DECLARED and not fresh:
        for form in forms:
            _refuse_equal_rows(form.row_keys, record)
    numbers, removed = row_numbers(len(examples)), None
    if evidence == Evidence.REMOVED:
        removed = forms[0].subset(numbers[~torch.isin(numbers, kept)])
    counted = tuple(form.subset(kept) for form in forms)
    return Counted(examples.subset(kept), evidence, record, counted, removed)
