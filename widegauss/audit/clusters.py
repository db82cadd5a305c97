"""Signs of many small groups of rows, such as the visits of each patient, in any order."""

import numpy as np

from widegauss.audit.cells import Cells, Sign, is_far_below
from widegauss.audit.nearest import nearest_errs, nearest_rows, spread

_CURE = "name the column that says whose each row is (--group, or groups=)"
_FEWEST_GROUPS, _MANY_GROUPS = 8, 20
_LARGEST_GROUP = 0.2  # of the rows; a commoner value may stand for none, or for any other
_MOST_PAIRS = 1024
# Labels that differ within a group, as a share of those of random pairs.
_DIFFERING, _DIFFERING_IF_UNALIKE = 0.4, 0.2
_FEWEST_CHANGES = 4  # of label between adjacent values; an ordinary column has a threshold or two
_CLOSER = 0.5  # the distance within a group, as a share of that between groups
_STEPS = 0.6  # the distance between groups, as a share of that of random rows
_FEWEST_VALUES, _FEWEST_COLUMNS = 16, 3  # a few coarse columns form clusters by nature
_FEWEST_COARSE_COLUMNS = 8
_PROBED_ROWS, _MOST_ROWS = 512, 2**15
_INSIDE = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the ranks that are tried as a cluster's edge
_GAP = 1.6  # how much faster the distance grows on leaving a cluster than further out
_COARSE_STEPS = 1.5  # of the least squared distance; in coarse columns, one such step is no gap

Pairs = tuple[np.ndarray, np.ndarray]


def _pairs(cells: Cells, column: int) -> tuple[Pairs, Pairs] | None:
    """Rows with one value, and rows with adjacent values, if the column has enough small groups."""
    counts = cells.value_counts[column]
    small = counts <= _LARGEST_GROUP * len(cells.labels)
    in_tails = counts[~small].sum() > len(cells.labels) / 4  # as the rare values of a quantity are
    if (small & (counts > 1)).sum() < (_MANY_GROUPS if in_tails else _FEWEST_GROUPS):
        return None
    rows = cells.ranks[:, column].argsort(kind="stable")[small.repeat(counts)]
    sizes = counts[small]
    group, starts = np.arange(len(sizes)).repeat(sizes), sizes.cumsum() - sizes
    unequal = cells.keys[rows[:-1]] != cells.keys[rows[1:]]  # copies have their own detectors
    within = np.flatnonzero((np.diff(group) == 0) & unequal)
    own = np.flatnonzero(group < group[-1])
    adjacent = starts[group[own] + 1] + own % sizes[group[own] + 1]
    return (rows[within], rows[within + 1]), (rows[own], rows[adjacent])


def _are_alike(cells: Cells, column: int, within: Pairs, between: Pairs) -> bool:
    """An ordinary column may tell the label too, but it does not settle the other columns."""
    near, far = (
        np.abs(cells.ranks[spread(first, _MOST_PAIRS)] - cells.ranks[spread(second, _MOST_PAIRS)])
        for first, second in (within, between)
    )
    closer = near.mean(0) < _CLOSER * far.mean(0)
    # A few steps of one quantity may settle its kin, but adjacent steps are then closer than most.
    if len(np.unique(cells.ranks[within[0], column])) < _MANY_GROUPS:
        closer &= far.mean(0) > _STEPS * np.abs(np.diff(cells.ranks, axis=0)).mean(0)
    return bool(np.delete(closer, column).sum() >= max(2, (len(closer) - 1) / 3))


def _only_the_value_tells(cells: Cells, column: int, within: Pairs, between: Pairs) -> bool:
    """Neither an adjacent value tells the label, nor the nearest row with any other value."""
    labels, values = cells.labels, cells.ranks[:, column]
    if len(within[0]) < len(labels) / 3 or not cells.share_labels(*within, _DIFFERING_IF_UNALIKE):
        return False
    error = (labels[within[0]] != labels[within[1]]).mean()
    least = max(error / _DIFFERING_IF_UNALIKE, cells.chance_of_two_labels / 2)
    group = np.unique(values[between[0]], return_inverse=True)[1]
    changes = np.bincount(group, labels[between[0]] != labels[between[1]]) / np.bincount(group)
    if changes.mean() < least or (changes > 0.5).sum() < _FEWEST_CHANGES:
        return False
    errs = nearest_errs(cells, within[0], lambda rows: values[rows, None] == values)
    return bool(errs.mean() >= least)


def grouping_column(cells: Cells) -> Sign | None:
    # A name or a number for each group has fewer values than a measurement of it.
    for column in np.argsort([len(counts) for counts in cells.value_counts], kind="stable"):
        pairs = _pairs(cells, column)
        if pairs is None or not cells.share_labels(*pairs[0], _DIFFERING):
            continue
        if _are_alike(cells, column, *pairs):
            shared = "are alike in the other columns and in their label"
        elif _only_the_value_tells(cells, column, *pairs):
            shared = "share their label, which rows with other values do not tell"
        else:
            continue
        rows = f"Rows with the same value in the column {cells.names[column]}"
        return Sign(f"{rows} {shared}, as with the visits of one patient.", _CURE)
    return None


def tight_clusters(cells: Cells) -> Sign | None:
    """In the fine columns, and then in all, if coarse ones are enough to tell rows apart."""
    every, fine = cells.columns_with(2), cells.columns_with(_FEWEST_VALUES)
    rows_differ = 2 * len(np.unique(cells.keys)) > len(cells.keys)
    if rows_differ and len(every) - len(fine) >= _FEWEST_COARSE_COLUMNS:
        return _clusters_in(cells, fine) or _clusters_in(cells, every, _COARSE_STEPS)
    return _clusters_in(cells, fine)


def _clusters_in(cells: Cells, columns: list[int], least_steps: float = 0) -> Sign | None:
    """A row's nearest few share its label, then comes a gap, and those beyond it do not.

    In an independent sample, the distance grows about as much with each doubling of the rank.
    """
    ranks, labels = cells.ranks[:_MOST_ROWS, columns], cells.labels[:_MOST_ROWS]
    # The clusters must be far smaller than a class, which is a cluster too.
    in_class = np.square(np.unique(labels, return_counts=True)[1]).sum() / len(labels)
    reach = int(min(512, in_class / 2))
    if len(columns) < _FEWEST_COLUMNS or reach < 16:
        return None
    probed = spread(np.arange(len(labels)), _PROBED_ROWS)
    rows, squares = nearest_rows(ranks, probed, reach)
    if not np.isfinite(squares).all():
        return None
    differ, logs = labels[rows] != labels[probed, None], np.log(squares)
    for inside in _INSIDE[: np.searchsorted(_INSIDE, reach // 16, "right")]:
        beyond, further = 4 * inside, 16 * inside
        leaving = np.median(logs[:, beyond - 1] - logs[:, inside - 1])
        outside = np.median(logs[:, further - 1] - logs[:, beyond - 1])
        near, far = differ[:, 0].mean(), differ[:, beyond:further].mean()
        told = near < far / 2 and is_far_below(near, far, far / len(probed))
        steps = np.median(squares[:, beyond - 1] - squares[:, inside - 1]) / squares.min()
        if told and leaving > _GAP * outside and steps > least_steps:
            return Sign(
                "The rows lie in many small clusters, as the visits of one patient or altered "
                f"copies do: {1 - near:.0%} share the label of their nearest row, but only "
                f"{1 - far:.0%} that of the rows just beyond their cluster.",
                _CURE,
            )
    return None
