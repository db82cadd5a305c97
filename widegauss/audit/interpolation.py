"""A sign of rows that were made between two others of their class, as SMOTE makes them.

Seen from such a row, two neighbours lie in exactly opposite directions. In an independent sample,
the chance that the best-aligned pair is r times as well aligned as the next is about r^m, where m
is one less than the number of dimensions that the rows fill. So the test needs no unit of length.
"""

import numpy as np

from widegauss.audit.cells import Cells, Sign, is_far_below
from widegauss.audit.nearest import nearest_rows

_FEWEST_VALUES = 16  # in a column; coarser ones are categories, which are not interpolated
_FEWEST_WHOLE_VALUES = 128  # with so many, rounding to whole numbers hardly bends a line
_FEWEST_ROWS, _MOST_ROWS = 24, 2**15  # of a class
_PROBED_ROWS, _PROBED_IN_ALL = 128, 1280  # of a class, and of all classes
_NEIGHBOURS = 128
_ENDS = (0, 1, 2, 3, 5, 8, 12)  # which of the nearest rows are tried as one end of the line
_LARGEST_POWER = 4  # of m
_CHANCE = 2e-3  # for one row and one end
_MOVING_COLUMNS = 3  # fewer may follow from each other, as a total does from a quantity
_SHARE = 0.15  # of the probed rows of a class
_FEWEST_LINES = 8  # in different directions
_FACING_ROWS, _FACING_REACH = 12, 96  # in a set of neighbours, and in all sets
_USUALLY_FACING = 0.2  # of independent rows, at most, since far rows lie more to one side
_FACING_EXCESS = 2.5  # over the share of another class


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
    centred = directions - directions.mean(1, keepdims=True)
    spans = centred.transpose(0, 2, 1) @ centred
    dimensions = spans.trace(axis1=1, axis2=2) ** 2 / np.square(spans).sum((1, 2)).clip(1e-300)
    # That participation ratio undercounts uneven dimensions, so m is taken to grow faster than it.
    powers = (1.5 * (dimensions - 1.5)).clip(1, _LARGEST_POWER)
    aligned = usable & (powers[:, None] * gaps > -np.log(_CHANCE))
    return np.asarray(ends[np.arange(len(ends)), aligned.argmax(1)][aligned.any(1)])


def _share_facing(offsets: np.ndarray) -> float:
    """Of the rows whose nearest few have a more opposite pair than nearly all sets of further ones.

    Rounding blurs a line too much for one row to show it. But in an independent sample, near and
    far rows lie in equally random directions.
    """
    sets = min(offsets.shape[1], _FACING_REACH) // _FACING_ROWS
    if sets < 2 or offsets.shape[2] <= _MOVING_COLUMNS:
        return np.nan
    offsets = offsets[:, : sets * _FACING_ROWS].reshape(len(offsets), sets, _FACING_ROWS, -1)
    directions = offsets / np.linalg.norm(offsets, axis=3, keepdims=True).clip(1e-300)
    directions *= (np.abs(directions) > 1e-6).sum(3, keepdims=True) >= _MOVING_COLUMNS
    cosines = (directions @ directions.swapaxes(2, 3)).min((2, 3))
    return float((cosines[:, 0] < np.quantile(cosines[:, sets // 2 :], 0.05) - 1e-9).mean())


def _shares_between(values: np.ndarray, most_probed: int) -> tuple[float, float, float]:
    """Of one class: the share on lines, their number of directions, and `_share_facing`."""
    values = np.unique(values[np.isfinite(values).all(1)], axis=0)
    values = values[:, (values != values[:1]).any(0)]
    if len(values) < _FEWEST_ROWS or values.shape[1] < 2:
        return np.nan, 0, np.nan
    points = (values - values.min(0)) / np.ptp(values, axis=0)
    points = (points - points.mean(0)) / points.std(0)
    gaps = np.diff(np.sort(points, 0), axis=0)
    step = float(np.median(np.where(gaps > 0, gaps, np.inf).min(0)))
    probed = np.random.default_rng(0).permutation(len(points))[:most_probed]
    nearest = nearest_rows(points, probed, min(_NEIGHBOURS, len(points) - 1))[0]
    offsets = points[nearest] - points[probed, None]
    lines = _lines(offsets, step)
    directions = (~np.tril(np.abs(lines @ lines.T) > 0.9999, -1).any(1)).sum()
    return len(lines) / len(probed), directions, _share_facing(offsets[:, : len(points) // 3])


def _column_sets(cells: Cells) -> list[list[int]]:
    """The fine columns; then without those of few whole numbers, which may be codes or rounded."""
    filled, whole = np.isfinite(cells.values).mean(0) > 0.9, ~np.modf(cells.values)[0].any(0)
    fine = [column for column in cells.columns_with(_FEWEST_VALUES) if filled[column]]
    many = cells.columns_with(_FEWEST_WHOLE_VALUES)
    finest = [column for column in fine if column in many or not whole[column]]
    return [fine] if finest == fine else [fine, finest]


def interpolated_rows(cells: Cells) -> Sign | None:
    classes = [rows[-_MOST_ROWS:] for rows in cells.classes() if len(rows) >= _FEWEST_ROWS]
    probed = int(np.clip(_PROBED_IN_ALL // max(1, len(classes)), _FEWEST_ROWS, _PROBED_ROWS))
    sizes = [len(rows) for rows in classes]
    for columns in _column_sets(cells) if classes else ():
        found = [_shares_between(cells.values[rows][:, columns], probed) for rows in classes]
        on_lines, directions, facing = np.array(found).T
        # A formula can put rows on lines too, but in a few directions, or in every class.
        by_formula = np.fmin.reduce(on_lines) if len(columns) <= _MOVING_COLUMNS else 0.0
        exact = (on_lines >= max(_SHARE, 4 * by_formula)) & (directions >= _FEWEST_LINES)
        variances = _USUALLY_FACING * (1 - _USUALLY_FACING) / np.minimum(sizes, probed)
        rounded = is_far_below(_USUALLY_FACING, facing, variances)
        rounded &= facing > _FACING_EXCESS * np.fmin.reduce(facing)
        if share := max([0, *on_lines[exact], *facing[rounded]]):
            return Sign(
                f"About {share:.0%} of the rows of a class lie on a line between two others of "
                "that class, as the rows that SMOTE makes do.",
                "certify the original rows, and steer training with class_weight or sample_weight",
            )
    return None
