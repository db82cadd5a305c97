"""Signs in the order of the rows: a row number that tells the label, and a time series."""

import numpy as np

from widegauss.audit.cells import Cells, Sign, is_far_below
from widegauss.audit.nearest import nearest_errs

_FEWEST_ROWS = 80  # in a class
_LONGEST_LAG = 64
_DIFFERING = 0.6  # labels of successive numbers, as a share of those of random pairs
# The distance between neighbours, as a share of that between rows further apart. Overlapping image
# windows give 0.55, and scikit-learn's digits, which come in runs by writer, 0.77.
_CLOSER = 0.66
_MONOTONE = 0.95  # of a column's steps, that go one way
_CLOSE_BY = 0.05  # in the file, as a share of a class's rows
_CORRELATED = 0.9  # a column whose ranks follow a sort key so closely is sorted along with it
# Without the rows close by, the nearest row's error must rise by so many deviations. Unless most
# columns are closer, it must also rise by this share of the error of a random row.
_RISE_DEVIATIONS, _MOST_COLUMNS, _LEAST_RISE = 2.5, 2 / 3, 0.2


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
    along = np.abs(np.atleast_2d(np.corrcoef(ranks.T))[keys]) > _CORRELATED
    return [*keys, *np.flatnonzero(along.any(0))]


def _closer_columns(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Each is [pairs, columns] of distances. A quarter of the columns, and two, must show it."""
    closer = near.sum(0) < _CLOSER * far.sum(0)
    enough = closer.sum() >= max(1, min(2, len(closer)), len(closer) / 4)
    near, far = near[:, closer].sum(1), far[:, closer].sum(1)
    evident = enough and is_far_below(near.sum(), far.sum(), np.square(far - near).sum())
    return np.asarray(closer & evident)


def _errors_by_nearest_row(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Among all rows, and among those that are far away in the file.

    Places are counted within each class, since a file may be sorted by class.
    """
    places = np.empty(len(cells.labels))
    for rows in cells.classes():
        places[rows] = (np.arange(len(rows)) + 0.5) / len(rows)

    def close_by(rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(places[rows, None] - places) < _CLOSE_BY)

    rows = np.arange(len(places))
    return nearest_errs(cells, rows), nearest_errs(cells, rows, close_by)


def similar_neighbours(cells: Cells) -> Sign | None:
    """It compares rows of one class only, so that a file which is sorted by class passes."""
    nears, fars = [], []
    for rows in cells.classes():
        if len(rows) >= _FEWEST_ROWS and cells.names:
            ranks, lag = cells.ranks[rows], min(_LONGEST_LAG, len(rows) // 20)
            nears.append(np.abs(ranks[:-lag] - ranks[1 : 1 - lag]))
            fars.append(np.abs(ranks[:-lag] - ranks[lag:]))
    if not nears:
        return None
    near, far = np.concatenate(nears), np.concatenate(fars)
    if not _closer_columns(near, far).any():
        return None
    near, far = np.delete(np.stack([near, far]), _sort_keys(cells), 2)
    if not (closer := _closer_columns(near, far)).any():
        return None
    # Sorting by what the table does not show, such as a district, makes neighbours alike too. But
    # it does so in some columns only, and it hardly helps to guess their labels.
    among_all, among_far = _errors_by_nearest_row(cells)
    rise, changed = among_far.mean() - among_all.mean(), (among_far != among_all).sum()
    least = 0 if closer.mean() > _MOST_COLUMNS else _LEAST_RISE * cells.chance_of_two_labels
    if rise <= least or rise * len(among_all) < _RISE_DEVIATIONS * changed**0.5:
        return None
    closeness = 1 - near[:, closer].sum() / far[:, closer].sum()
    return Sign(
        f"In {closer.sum()} of the columns, rows that follow each other are {closeness:.0%} closer "
        "than rows further apart, as in a time series, in overlapping windows or in runs from one "
        "source. Sorting does not seem to explain it: the nearest row has another label "
        f"{among_all.mean():.0%} of the time, but {among_far.mean():.0%} if it must be far away in "
        "the file.",
        "make each source, or each period that is long enough to forget the last, a group "
        "(--group, or groups=)",
    )
