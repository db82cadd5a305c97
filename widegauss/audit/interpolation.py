"""A sign of rows that were made between two others of their class, as SMOTE makes them.

Seen from such a row, two neighbours lie in exactly opposite directions. In an independent sample,
the chance that the best-aligned pair is r times as well aligned as the next is about r^m, where m
is one less than the number of dimensions that the rows fill. So the test needs no unit of length.
"""

import numpy as np

from widegauss.audit.cells import Cells, Sign

_FEWEST_VALUES = 16  # in a column; coarser ones are categories, which are not interpolated
_FEWEST_WHOLE_VALUES = 128  # with so many, rounding to whole numbers hardly bends a line
_FEWEST_ROWS, _MOST_ROWS = 24, 2**15  # of a class
_PROBED_ROWS, _PROBED_IN_ALL = 128, 1280  # of a class, and of all classes
_FIRST_PROBED = 24  # the others are probed only if these show a line
_NEIGHBOURS = 128
_THINNING, _FEWEST_THINNED = 5, 200
_ENDS = (0, 1, 2, 3, 5, 8, 12)  # which of the nearest rows are tried as one end of the line
_LARGEST_POWER = 4  # of m
_CHANCE = 2e-3  # for one row and one end
_MOVING_COLUMNS = 3  # fewer may follow from each other, as a total does from a quantity
_SHARE = 0.15  # of the probed rows of a class
_FEWEST_LINES = 8  # in different directions


def _offsets(points: np.ndarray, probed: np.ndarray) -> np.ndarray:
    """[probed, neighbours, columns]: from each probed row to its nearest, nearest first."""
    squares = np.square(points).sum(1) - 2 * points[probed] @ points.T
    squares[np.arange(len(probed)), probed] = np.inf
    count = min(_NEIGHBOURS, len(points) - 1)
    nearest = squares.argpartition(count - 1)[:, :count]
    nearest = np.take_along_axis(nearest, np.take_along_axis(squares, nearest, 1).argsort(), 1)
    return points[nearest] - points[probed, None]


def _dimensions(directions: np.ndarray) -> np.ndarray:
    """For each probed row, about how many its neighbours fill: their participation ratio."""
    centred = directions - directions.mean(1, keepdims=True)
    covariance = centred.transpose(0, 2, 1) @ centred
    squares = np.square(covariance).sum((1, 2)).clip(1e-300)
    return np.asarray(np.square(covariance.trace(axis1=1, axis2=2)) / squares)


def _lines(offsets: np.ndarray, step: float) -> np.ndarray:
    """[rows, columns]: a direction for each probed row whose neighbours align beyond chance.

    `step` is the resolution of the values. On a grid, rows align exactly by chance.
    """
    lengths = np.linalg.norm(offsets, axis=2).clip(1e-300)
    directions = offsets / lengths[..., None]
    ends = directions[:, _ENDS]
    cosines = ends @ directions.transpose(0, 2, 1)  # [probed, ends, neighbours]
    sines = np.sqrt((1 - np.square(cosines)).clip(0))
    usable = (sines > 0.1).mean(2) > 0.25  # or the whole class may lie on one line
    usable &= (np.abs(ends) > 1e-6).sum(2) >= min(offsets.shape[2], _MOVING_COLUMNS)

    blur = step / np.minimum(lengths[:, _ENDS, None], lengths[:, None])
    misfits = np.where(cosines < 0, np.maximum(sines, blur).clip(1e-6, 1), 1)
    # Several rows may lie on one line, so the gap may come after any of the best pairs.
    gaps = np.diff(np.log(np.sort(misfits))).max(2)
    # The participation ratio undercounts uneven dimensions, so m is taken to grow faster than it.
    powers = (1.5 * (_dimensions(directions) - 1.5)).clip(1, _LARGEST_POWER)
    aligned = usable & (powers[:, None] * gaps > -np.log(_CHANCE))
    return np.asarray(ends[np.arange(len(ends)), aligned.argmax(1)][aligned.any(1)])


def _are_many(lines: np.ndarray) -> bool:
    """A formula with a few cases puts rows on lines too, but in a few directions only."""
    repeats = np.tril(np.abs(lines @ lines.T) > 0.9999, -1).any(1)
    return bool((~repeats).sum() >= _FEWEST_LINES)


def _share_between(values: np.ndarray, most_probed: int) -> float:
    """Of the rows of one class. It is 0 where too few lines are found."""
    values = values[np.isfinite(values).all(1)]
    if len(values) < _FEWEST_ROWS:
        return 0.0
    values = np.unique(values[:, (values != values[0]).any(0)], axis=0)
    if len(values) < _FEWEST_ROWS or values.shape[1] < 2:
        return 0.0
    points = (values - values.min(0)) / np.ptp(values, axis=0)
    points = (points - points.mean(0)) / points.std(0)
    gaps = np.diff(np.sort(points, 0), axis=0)
    step = float(np.median(np.where(gaps > 0, gaps, np.inf).min(0)))
    points, share = np.random.default_rng(0).permutation(points), 0.0
    while True:
        probed = np.arange(min(len(points), most_probed))
        if len(_lines(_offsets(points, probed[:_FIRST_PROBED]), step)):
            lines = _lines(_offsets(points, probed), step)
            share = max(share, len(lines) / len(probed) if _are_many(lines) else 0.0)
        # On a crowded line, rounding blurs the directions to the nearest rows. Thinning clears it.
        points = points[: len(points) // _THINNING]
        if len(points) < _FEWEST_THINNED:
            return share


def _column_sets(cells: Cells) -> list[list[int]]:
    """The fine columns; then without those of few whole numbers, which may be codes or rounded."""
    fine = [
        column
        for column, counts in enumerate(cells.value_counts)
        if len(counts) >= _FEWEST_VALUES
        and column not in cells.counters
        and np.isfinite(cells.values[:, column]).mean() > 0.9
    ]
    finest = [
        column
        for column in fine
        if len(cells.value_counts[column]) >= _FEWEST_WHOLE_VALUES
        or np.modf(cells.values[:, column])[0].any()
    ]
    return [fine] if finest == fine else [fine, finest]


def largest_share(cells: Cells) -> float:
    """Of the rows of any one class, that lie between two others."""
    classes = [rows[-_MOST_ROWS:] for rows in cells.classes() if len(rows) >= _FEWEST_ROWS]
    probed = int(np.clip(_PROBED_IN_ALL // max(1, len(classes)), _FEWEST_ROWS, _PROBED_ROWS))
    largest = 0.0
    for columns in _column_sets(cells):
        shares = [_share_between(cells.values[rows][:, columns], probed) for rows in classes]
        # A formula can put a few columns on lines too, but it does so in every class.
        by_formula = min(shares, default=0.0) if len(columns) <= _MOVING_COLUMNS else 0.0
        largest = max([largest, *(share for share in shares if share > 4 * by_formula)])
    return largest


def interpolated_rows(cells: Cells) -> Sign | None:
    if (share := largest_share(cells)) < _SHARE:
        return None
    return Sign(
        f"About {share:.0%} of the rows of a class lie on a straight line between two others of "
        "that class, as the rows that SMOTE makes do.",
        "certify the original rows, and steer training with class_weight or sample_weight",
    )
