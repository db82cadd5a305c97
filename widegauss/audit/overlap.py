"""Signs that a sample is not independent of the rows that a network saw.

Most functions take hashes of inputs. Were both samples independent draws from one distribution,
every way of dealing their pooled rows between them would be as likely as any other.
"""

import math

import torch
from torch import Tensor

from widegauss._utils.tails import log_binomial_tail, log_choose, log_hypergeometric_tail
from widegauss.audit.cells import Sign
from widegauss.data.examples import ROUNDED, Examples, row_numbers
from widegauss.data.row_record import RowRecord
from widegauss.data.row_sets import RowSet, labelled_keys, numbered
from widegauss.data.unseen import Counted, Evidence, compared_column, share_rows

LOG_LEVEL = math.log(1e-9)  # how seldom a test of the data may refuse an honest sample
_LEAST_EXPECTED = 5  # rows in a cell, for the chi-squared distribution to hold
_PROBED_ROWS, _FEWEST_PROBED = 64, 32  # of the seen rows, for altered copies
_RATIO, _SHARE = 0.25, 0.75
_HOLDS_SEEN_ROWS = (
    "these examples overlap the rows that the prior saw far more than new rows would: they hold "
    "those very rows"
)


def _pairs_straddle(in_seen: Tensor, in_given: Tensor) -> bool:
    """Of the inputs that occur twice in all, too many occur once in each sample."""
    n, m = int(in_seen.sum()), int(in_given.sum())
    pairs = in_seen + in_given == 2
    on_one_side = int((pairs & (in_seen != 1)).sum())
    chance = 1 - 2 * n * m / ((n + m) * (n + m - 1))
    return log_binomial_tail(on_one_side, int(pairs.sum()), chance) < LOG_LEVEL


def _in_order(seen: Tensor, given: Tensor, in_given: Tensor) -> bool:
    """The seen rows stand among the given ones in their own order, and chance cannot explain it."""
    remaining = iter(given.tolist())
    if not all(row in remaining for row in seen.tolist()):
        return False
    placings = log_choose(len(given), seen.new_tensor(len(seen), dtype=torch.float64))
    return float(placings + (in_given[seen].double() / len(given)).log().sum()) < LOG_LEVEL


def _too_alike(in_seen: Tensor, in_given: Tensor) -> bool:
    """The counts of the common inputs agree better than those of two samples would."""
    pooled = (in_seen + in_given).double()
    share = float(in_seen.sum() / pooled.sum())
    common = pooled * min(share, 1 - share) >= _LEAST_EXPECTED
    if common.sum() < 10:
        return False
    gaps = (in_seen - share * pooled).square() / (pooled * share * (1 - share))
    degrees = (common.sum() - 1).double()
    return bool(torch.special.gammainc(degrees / 2, gaps[common].sum() / 2) < math.exp(LOG_LEVEL))


def holds_all(given: Tensor, part: Tensor) -> bool:
    """Whether `given` evidently holds every row of `part`, and not just rows that equal them."""
    (given, part), (in_given, in_part) = numbered(given, part)
    if not len(part) or (in_given < in_part).any():
        return False
    return _in_order(part, given, in_given) or _too_alike(in_part, in_given)


def overlaps(keys: Tensor, rows: RowSet, column: int = ROUNDED) -> bool:
    """Whether the rows with these keys evidently hold many of `rows`, or all of them."""
    given, part = keys[:, column], rows.keys[:, column]
    if share_rows(given, part):
        _, (in_given, in_part) = numbered(given, part)
        if _pairs_straddle(in_part, in_given) or holds_all(given, part):
            return True
    return any(summary.overlaps(keys) for summary in rows.without_keys)


def is_thinned(given: Tensor, part: Tensor) -> bool:
    """Whether `given` has each distinct row of `part`, which has repeats, and none of its own."""
    _, (in_given, in_part) = numbered(given, part)
    return bool((in_part > 1).any() and in_given.max() == 1 and in_given[in_part > 0].all())


def _directions(x: Tensor) -> Tensor:
    """What rescaling keeps of each row; with several columns, what a shift keeps too."""
    rows = x.cpu().reshape(len(x), -1).double().nan_to_num(0.0)
    if rows.shape[1] >= 4:
        rows = rows - rows.mean(1, keepdim=True)
    return torch.nn.functional.normalize(rows, eps=1e-300)


def holds_copies(examples: Examples, seen: Examples) -> bool:
    """Whether most of `seen` have a rounded, shifted or rescaled copy in `examples`.

    In an independent sample, a row's nearest is seldom much closer than its second nearest: a
    ratio under r has a chance of about r at most. Too few rows cannot tell.
    """
    known = _directions(seen.spread(_PROBED_ROWS)[0]).unique(dim=0)
    if len(known) < _FEWEST_PROBED:
        return False
    distances = known.new_full((len(known), 2), torch.inf)
    rows = torch.zeros_like(distances, dtype=torch.int64)
    for first, x, _ in examples.batches():
        found = torch.cdist(known, _directions(x)).clamp(min=1e-7)  # less is rounding
        numbers = row_numbers(first, first + len(x)).expand_as(found)
        distances, places = torch.cat([distances, found], 1).topk(2, largest=False)
        rows = torch.cat([rows, numbers], 1).gather(1, places)
    copies = rows[distances[:, 0] < _RATIO * distances[:, 1], 0]
    return len(copies.unique()) >= _SHARE * len(known)


def part_of_training(counted: Counted, record: RowRecord, *, fresh: bool) -> Sign | None:
    """The counted rows hold some that a posterior was trained on, and lack others.

    Where rows recur, a new sample may lie wholly among the trained ones, which `fresh` admits.
    """
    is_recorded_part = counted.record is not None and len(counted.record.held_out) > 0
    if is_recorded_part and counted.evidence != Evidence.DECLARED:
        return None  # it was set aside before the network could have a say
    keys = counted.examples.row_keys
    record = record.recognising(keys)
    given, trained = keys[:, ROUNDED], record.trained.keys[:, ROUNDED]
    missing = int((~torch.isin(trained, torch.cat([given, record.seen.keys[:, ROUNDED]]))).sum())
    among = int(torch.isin(given, trained).sum())
    all_among = among == len(given)
    for summary in record.trained.without_keys:
        shared, absent = summary.sketch.shared_and_missing(keys)
        among, missing = among + shared, missing + absent
    if not missing:
        return None
    if not (evident := overlaps(keys, record.trained)) and (fresh or not all_among):
        return None
    cure = "certify all the rows that `fit` was given, or new ones"
    return Sign(
        f"{'About ' if record.trained.without_keys else ''}"
        f"{among:,} of the rows are ones that the network was trained on, but "
        f"{missing:,} other such rows are left out, so the network may have picked these, as it "
        "does its confident rows.",
        cure if evident else f"{cure}; if these are new, and recur by chance, pass fresh=True",
    )


def check_split_is_random(seen: Tensor, rest: Tensor) -> None:
    """Given the labels of two parts of one sample, refuses if a class is split too unevenly."""
    total = len(seen) + len(rest)
    labels, sizes = torch.cat([seen, rest]).unique(return_counts=True)
    in_seen = torch.bincount(torch.searchsorted(labels, seen.contiguous()), minlength=len(labels))
    for label, size, count in zip(labels.tolist(), sizes.tolist(), in_seen.tolist(), strict=True):
        too_few = log_hypergeometric_tail(count, len(seen), size, total)
        too_many = log_hypergeometric_tail(size - count, len(rest), size, total)
        if min(too_few, too_many) < LOG_LEVEL - math.log(2 * len(labels)):
            raise ValueError(
                f"the split is not random: class {label} is {count / len(seen):.1%} of the rows "
                f"that the prior saw, and {(size - count) / len(rest):.1%} of the rest. The rest "
                "is then no sample of the data's distribution: shuffle the rows before splitting"
            )


def _check_declared(keys: Tensor, record: RowRecord) -> None:
    """For rows that are neither the whole sample nor its held-out part."""
    column = compared_column(keys, record)
    tables = (keys, record.seen.keys, record.held_out.keys)
    given, seen, held_out = (table[:, column] for table in tables)
    if not share_rows(given, seen) and share_rows(held_out, seen) and share_rows(given, held_out):
        raise ValueError(
            "these examples overlap the held-out part, but lack its rows that equal ones the "
            "prior saw: dropping rows by content makes a certificate false"
        )
    rows, *parts = (labelled_keys(table, column) for table in tables)
    if any(is_thinned(rows, part) for part in parts):
        raise ValueError(
            "these examples are the old rows with their repeats taken out: dropping rows by "
            "content makes a certificate false"
        )
    if len(seen) and holds_all(given, torch.cat([seen, held_out])):
        raise ValueError(_HOLDS_SEEN_ROWS)


def _check_holds_none(counted: Examples, record: RowRecord, removed: Examples | None) -> None:
    column = compared_column(counted.row_keys, record)
    given, seen = counted.row_keys[:, column], record.seen.keys[:, column]
    if overlaps(counted.row_keys, record.seen, column):
        raise ValueError(_HOLDS_SEEN_ROWS)
    unequal = (~torch.isin(given, seen)).nonzero()[:, 0]
    if removed is not None and len(unequal) and holds_copies(counted.subset(unequal), removed):
        raise ValueError(
            "beside the rows that the prior saw, these examples hold rounded, shifted or rescaled "
            "copies of them: pass the original sample"
        )


def refuse_overlap(counted: Counted, *, grouped: bool) -> None:
    """Raises if the counted rows seem to hold those that the prior saw, or to be split unevenly.

    `grouped` says that whole groups were split, which leaves the classes less even.
    """
    if counted.record is None:
        return
    for form in counted.forms:
        if counted.evidence == Evidence.DECLARED:
            _check_declared(form.row_keys, counted.record)
        _check_holds_none(form, counted.record, counted.removed)
    if counted.evidence != Evidence.DECLARED and not grouped:
        check_split_is_random(*counted.labels_of_both_parts())
