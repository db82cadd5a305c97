"""Which examples a certificate may count, given the rows that a prior saw, and on what evidence.

A held-out row may happen to equal a seen one, and must still count: dropping rows by content would
leave a sample of rare cases only. So rows go only where the data is known to be the whole sample,
one copy for each that the prior saw.

This rule is exact, and part of the certificates' format: `verify` applies it again, so it must
never change. Guesses belong in `audit`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
from torch import Tensor

from widegauss.data.examples import EXACT, ROUNDED, Examples, quartiles, row_numbers
from widegauss.data.row_record import RowRecord
from widegauss.data.row_sets import (
    earlier_copies,
    finer_than_float32,
    labelled_keys,
    numbered,
    rounding_merges,
)

Features = Callable[[Tensor], Tensor]


class Evidence(StrEnum):
    """Why the counted rows are taken to be new. Certificates store these strings."""

    NOTHING_SEEN = "nothing_seen"
    REMOVED = "seen_rows_removed"
    HELD_OUT = "held_out_part"
    DECLARED = "declared"


@dataclass(frozen=True)
class Counted:
    """The examples that a certificate may count, and why."""

    examples: Examples
    evidence: Evidence
    record: RowRecord | None = None  # what they were compared with
    forms: tuple[Examples, ...] = ()  # them, in each form in which the record may hold rows
    removed: Examples | None = None  # the seen rows, if they were found and taken out

    def labels_of_both_parts(self) -> list[Tensor]:
        """Of the seen rows and of these. Quarters stand for real targets, if both are at hand."""
        assert self.record is not None
        if not self.examples.has_real_targets:
            return [self.record.seen.labels(), self.examples.labels()]
        if self.removed is None:
            return [row_numbers(0)] * 2
        parts = [self.removed.first_targets(), self.examples.first_targets()]
        return [torch.bucketize(part, quartiles(torch.cat(parts))) for part in parts]


def share_rows(first: Tensor, second: Tensor) -> bool:
    return bool(torch.isin(first, second).any())


def compared_column(keys: Tensor, record: RowRecord) -> int:
    """Rows are compared exactly, unless one side has been rounded to float32."""
    seen_finer = any(part.exact_digest != part.digest for part in record.seen.summaries)
    return EXACT if seen_finer and finer_than_float32(keys) else ROUNDED


def _recognise(keys: Tensor, record: RowRecord, column: int) -> tuple[Evidence, Tensor] | None:
    """If these are the held-out part or the whole sample: which, and whether each row counts."""
    tables = (keys, record.seen.keys, record.held_out.keys)
    (numbers, _, _), (given, seen, held_out) = numbered(*(labelled_keys(t, column) for t in tables))
    if torch.equal(given, held_out) and not torch.equal(given, seen):
        return Evidence.HELD_OUT, torch.ones_like(numbers, dtype=torch.bool)
    if len(record.held_out):
        whole = torch.equal(given, seen + held_out) or torch.equal(given, seen)
    else:  # an extra copy of a seen row could as well mean a held-out part in which rows recur
        whole = torch.equal(given[seen > 0], seen[seen > 0])
    if not whole or not seen.any():
        return None
    undecided = ((seen > 0) & (seen < given))[numbers]
    if column == ROUNDED and rounding_merges(keys[undecided]):
        return None  # float32 cannot say which of these rows were the seen ones
    return Evidence.REMOVED, earlier_copies(numbers, given) >= seen[numbers]


def _evidence(keys: Tensor, record: RowRecord) -> tuple[Evidence, Tensor] | None:
    if compared_column(keys, record) == EXACT:
        found = _recognise(keys, record, EXACT)
        if found is not None or rounding_merges(keys):
            return found
    return _recognise(keys, record, ROUNDED)


def _refuse_equal_rows(keys: Tensor, record: RowRecord) -> None:
    column = compared_column(keys, record)
    if share_rows(keys[:, column], record.seen.keys[:, column]):
        advice = "" if len(record.held_out) else " If rows recur, give `held_out` beside `seen`."
        raise ValueError(
            f"these {len(keys):,} examples overlap the {len(record.seen):,} that the prior saw, "
            f"but are neither the original rows nor exactly the held-out part.{advice} If they "
            "are new rows, of which some happen to equal old ones, pass fresh=True"
        )


def _forms(examples: Examples, features: Features | None) -> Iterator[Examples]:
    """Seen rows may have been through the feature map."""
    yield examples
    if features is not None:
        yield examples.mapped(lambda x, y: (features(x.cpu()), y))


def _with_sample(record: RowRecord, keys: Tensor, counts: Tensor) -> RowRecord:
    """Notes where the seen rows are in this sample, unless their own sample is known."""
    return record if len(record.held_out) else record.with_split(keys[~counts], keys[counts])


def count_unseen(
    examples: Examples, record: RowRecord, *, features: Features | None = None, fresh: bool = False
) -> Counted:
    """`fresh` admits new rows that equal seen ones."""
    if not len(record.seen):
        return Counted(examples, Evidence.NOTHING_SEEN)
    forms, numbers = list(_forms(examples, features)), row_numbers(len(examples))
    for form in forms:
        record = record.recognising(form.row_keys)
        if (found := _evidence(form.row_keys, record)) is None:
            continue
        evidence, counts = found
        if evidence == Evidence.HELD_OUT:
            return Counted(examples, evidence, record, tuple(forms))
        if not counts.any():
            raise ValueError("the prior saw every one of these examples, so none can be certified")
        kept, removed = numbers[counts], form.subset(numbers[~counts])
        record = _with_sample(record, form.row_keys, counts)
        return Counted(examples.subset(kept), evidence, record, (form.subset(kept),), removed)
    for form in () if fresh else forms:
        _refuse_equal_rows(form.row_keys, record)
    return Counted(examples, Evidence.DECLARED, record, tuple(forms))


def with_training(record: RowRecord, keys: Tensor) -> RowRecord:
    """The record after a posterior was trained on these rows. Seen ones are not noted again."""
    if not len(keys):
        return record
    record = record.recognising(keys)
    if (found := _evidence(keys, record)) is not None:
        record, keys = _with_sample(record, keys, found[1]), keys[found[1]]
    elif not len(record.held_out) and not share_rows(keys[:, EXACT], record.seen.keys[:, EXACT]):
        record = record.with_split(record.seen.keys, keys)  # they may be the rest of the sample
    return replace(record, trained=record.trained.extended(keys))
