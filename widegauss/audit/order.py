"""Signs in the order of the rows: a row number that tells the label, and a time series."""

import numpy as np

from widegauss.audit.cells import Cells, Sign, is_far_below

_FEWEST_ROWS = 80  # in a class
_LONGEST_LAG = 64
_DIFFERING = 0.6  # labels of successive numbers, as a share of those of random pairs
# The distance between neighbours, as a share of that between rows further apart. Overlapping image
# windows give 0.55, and scikit-learn's digits, which come in runs by writer, 0.77.
_CLOSER = 0.66
_MONOTONE = 0.95  # of a column's steps, that go one way


def telling_counter(cells: Cells) -> Sign | None:
    for column in cells.counters:
        rows = np.flatnonzero(np.isfinite(cells.values[:, column]))
        rows = rows[cells.values[rows, column].argsort()]
        if cells.share_labels(rows[:-1], rows[1:], _DIFFERING):
            return Sign(
                f"The column {cells.names[column]} numbers the rows, and tells their label, as "
                "when rows are sorted by class before they are numbered, or follow each other in "
                "time.",
                "leave that column out (--drop). If the rows are in order of time, also make long "
                "periods the groups (--group, or groups=)",
            )
    return None


def _is_sorted(column: np.ndarray, tied: np.ndarray) -> bool:
    """Within each run of `tied` rows: whether it goes one way, or, as texts do, never returns."""
    steps = np.diff(column)[tied]
    if max((steps > 0).sum(), (steps < 0).sum()) >= _MONOTONE * (steps != 0).sum():
        return True
    blocks = np.r_[0, np.cumsum(~tied)]
    runs = blocks[-1] + 1 + (steps != 0).sum()
    return bool(runs == len(np.unique(blocks + column)) < 0.9 * len(column))


def _sort_keys(cells: Cells) -> list[int]:
    """The columns that the rows of each class are sorted by. Sorting does no harm."""
    rows = np.concatenate(cells.classes())
    ranks, tied, keys = cells.ranks[rows], np.diff(cells.labels[rows]) == 0, list[int]()
    while tied.mean() > 0.1:
        rest = (column for column in range(ranks.shape[1]) if column not in keys)
        if not (found := [column for column in rest if _is_sorted(ranks[:, column], tied)]):
            break
        keys += found
        tied &= ~np.diff(ranks[:, found], axis=0).any(1)
    return keys


def _are_closer(near: np.ndarray, far: np.ndarray) -> bool:
    """Each is [pairs, columns] of distances. A quarter of the columns, and two, must show it."""
    closer = near.sum(0) < _CLOSER * far.sum(0)
    if closer.sum() < max(1, min(2, len(closer)), len(closer) / 4):
        return False
    near, far = near[:, closer].sum(1), far[:, closer].sum(1)
    return is_far_below(near.sum(), far.sum(), np.square(far - near).sum())


def similar_neighbours(cells: Cells) -> Sign | None:
    """It compares rows of one class only, so that a file which is sorted by class passes."""
    nears, fars = [], []
    for rows in cells.classes():
        if len(rows) >= _FEWEST_ROWS:
            ranks, lag = cells.ranks[rows], min(_LONGEST_LAG, len(rows) // 20)
            nears.append(np.abs(ranks[:-lag] - ranks[1 : 1 - lag]))
            fars.append(np.abs(ranks[:-lag] - ranks[lag:]))
    if not nears:
        return None
    near, far = np.concatenate(nears), np.concatenate(fars)
    if not _are_closer(near, far):
        return None
    near, far = np.delete(np.stack([near, far]), _sort_keys(cells), 2)
    if not _are_closer(near, far):
        return None
    return Sign(
        f"Rows that follow each other are {1 - near.sum() / far.sum():.0%} closer than rows "
        "further apart, as in a time series, in overlapping windows or in runs from one source.",
        "make each source, or each period that is long enough to forget the last, a group "
        "(--group, or groups=)",
    )
