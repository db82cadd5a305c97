"""Which examples a certificate may count, given the rows that a prior saw, and on what evidence.

A held-out row may happen to equal a seen one, and must still count: dropping rows by content would
leave a sample of rare cases only. So rows go only where the data is known to be the whole sample,
one copy for each that the prior saw.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from widegauss.data import overlap
from widegauss.data.examples import EXACT, LABEL, ROUNDED, Examples, row_numbers
from widegauss.data.likeness import holds_copies
from widegauss.data.split import check_split_is_random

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
    sketches: Tensor


@dataclass(frozen=True)
class Counted:
    examples: Examples
    evidence: Evidence


def _labelled(keys: Tensor, column: int) -> Tensor:
    return keys[:, column] + _MIXER * keys[:, LABEL]


def _finer_than_float32(keys: Tensor) -> bool:
    return bool((keys[:, EXACT] != keys[:, ROUNDED]).any())


def _column(keys: Tensor, record: SeenRows) -> int:
    """Rows are compared exactly, unless one side has been rounded to float32."""
    both = _finer_than_float32(keys) and _finer_than_float32(record.seen)
    return EXACT if both else ROUNDED


def _rounding_merges(keys: Tensor) -> bool:
    return len(keys[:, EXACT].unique()) > len(keys[:, ROUNDED].unique())


def _recognise(keys: Tensor, record: SeenRows, column: int) -> tuple[Evidence, Tensor] | None:
    """If these are the held-out part or the whole sample: which, and the rows to count."""
    tables = [_labelled(table, column) for table in (keys, record.seen, record.held_out)]
    (numbers, _, _), (given, seen, held_out) = overlap.numbered(*tables)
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
    return Evidence.REMOVED, (overlap.earlier_copies(numbers, given) >= seen[numbers]).nonzero()[
        :, 0
    ]


def _evidence(keys: Tensor, record: SeenRows) -> tuple[Evidence, Tensor] | None:
    if _column(keys, record) == EXACT:
        found = _recognise(keys, record, EXACT)
        if found is not None or _rounding_merges(keys):
            return found
    return _recognise(keys, record, ROUNDED)


def _check_declared(keys: Tensor, record: SeenRows, fresh: bool) -> None:
    """For rows that are neither the whole sample nor its held-out part."""
    column = _column(keys, record)
    tables = (keys, record.seen, record.held_out)
    given, seen, held_out = (table[:, column] for table in tables)
    overlaps = overlap.share_rows(given, seen)
    if overlaps and not fresh:
        advice = "" if len(held_out) else " If rows recur, give `held_out` beside `seen`."
        raise ValueError(
            f"these {len(given):,} examples overlap the {len(seen):,} that the prior saw, but are "
            f"neither the original rows nor exactly the held-out part.{advice} If they are new "
            "rows, of which some happen to equal old ones, pass fresh=True"
        )
    if not overlaps and overlap.share_rows(held_out, seen) and overlap.share_rows(given, held_out):
        raise ValueError(
            "these examples overlap the held-out part, but lack its rows that equal ones the "
            "prior saw: dropping rows by content makes a certificate false"
        )
    rows, *parts = (_labelled(table, column) for table in tables)
    if any(overlap.is_thinned(rows, part) for part in parts):
        raise ValueError(
            "these examples are the old rows with their repeats taken out: dropping rows by "
            "content makes a certificate false"
        )
    if overlap.holds_all(given, torch.cat([seen, held_out])):
        raise _holds_seen_rows()


def _holds_seen_rows() -> ValueError:
    return ValueError(
        "these examples overlap the rows that the prior saw far more than new rows would: they "
        "hold those very rows"
    )


def _check_holds_none(counted: Examples, record: SeenRows) -> None:
    column = _column(counted.row_keys, record)
    given, seen = counted.row_keys[:, column], record.seen[:, column]
    if overlap.holds_some(given, seen):
        raise _holds_seen_rows()
    unequal = (~torch.isin(given, seen)).nonzero()[:, 0]
    if len(unequal) and holds_copies(counted.subset(unequal), record.sketches):
        raise ValueError(
            "these examples hold rounded or rescaled copies of the rows that the prior saw: pass "
            "the same values that it was given"
        )


def count_unseen(
    examples: Examples,
    record: SeenRows,
    *,
    features: Callable[[Tensor], Tensor] | None = None,
    fresh: bool = False,
    grouped: bool = False,
) -> Counted:
    """`fresh` admits new rows that equal seen ones. Seen rows may have been through `features`.

    `grouped` says that whole groups were split, which leaves the classes less even.
    """
    if not len(record.seen):
        return Counted(examples, Evidence.NOTHING_SEEN)
    views = [examples]
    if features is not None:
        views.append(examples.mapped(lambda x, y: (features(x.cpu()), y)))
    evidence, kept = Evidence.DECLARED, row_numbers(len(examples))
    for view in views:
        if found := _evidence(view.row_keys, record):
            evidence, kept = found
            if evidence == Evidence.REMOVED:  # so this is the form in which they were recorded
                views = [view]
            break
    for view in views:
        if evidence == Evidence.DECLARED:
            _check_declared(view.row_keys, record, fresh)
        _check_holds_none(view.subset(kept), record)
    counted = examples.subset(kept)
    if evidence != Evidence.DECLARED and not grouped:
        check_split_is_random(record.seen[:, LABEL], counted.labels())
    return Counted(counted, evidence)
