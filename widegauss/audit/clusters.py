"""Signs of many small groups of rows, such as the visits of each patient, in any order."""

import numpy as np

from widegauss.audit.cells import Cells, Sign, is_far_below

_FEWEST_GROUPS = 20
_MOST_PAIRS = 1024
_DIFFERING = 0.4  # labels within a group, as a share of those of random pairs
_CLOSER = 0.5  # the distance within a group, as a share of that between groups
_FEWEST_VALUES, _FEWEST_COLUMNS = 16, 3  # coarse columns form clusters by nature
_PROBED_ROWS, _MOST_ROWS = 256, 2**15
_GAP = 1.6  # how much faster the distance grows on leaving a cluster than further out


def _some(numbers: np.ndarray, most: int) -> np.ndarray:
    return numbers[:: -(-len(numbers) // most)]


def _names_groups(cells: Cells, column: int, shuffled: np.ndarray) -> bool:
    """Rows with one value share a label, and are far closer than rows with adjacent values.

    An ordinary column may tell the label too, but it does not settle the other columns.
    """
    counts = cells.value_counts[column]
    small = counts <= len(shuffled) / 10  # a commoner value may stand for none, or for any other
    if (small & (counts > 1)).sum() < _FEWEST_GROUPS:
        return False
    rows = shuffled[cells.ranks[shuffled, column].argsort(kind="stable")][small.repeat(counts)]
    same = np.diff(cells.ranks[rows, column]) == 0
    unequal = cells.keys[rows[:-1]] != cells.keys[rows[1:]]  # copies have their own detectors
    within, between = np.flatnonzero(same & unequal), np.flatnonzero(~same)
    if not cells.share_labels(rows[within], rows[within + 1], _DIFFERING):
        return False
    near, far = (
        np.delete(np.abs(cells.ranks[rows[pairs]] - cells.ranks[rows[pairs + 1]]), column, 1)
        for pairs in (_some(within, _MOST_PAIRS), _some(between, _MOST_PAIRS))
    )
    closer = near.mean(0) < _CLOSER * far.mean(0)
    return bool(closer.sum() >= max(2, len(closer) / 3))


def grouping_column(cells: Cells) -> Sign | None:
    shuffled = np.random.default_rng(0).permutation(len(cells.labels))
    # A name or a number for each group has fewer values than a measurement of it.
    for column in np.argsort([len(counts) for counts in cells.value_counts], kind="stable"):
        if _names_groups(cells, column, shuffled):
            return Sign(
                f"Rows with the same value in the column {cells.names[column]} are alike in the "
                "other columns and in their label, as the visits of one patient are.",
                "name the column that says whose each row is (--group, or groups=)",
            )
    return None


def _nearest(ranks: np.ndarray, probed: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """[probed, count]: the nearest rows that are not equal to each, and their squared distances."""
    sizes, rows, distances = np.square(ranks).sum(1), [], []
    for some in np.array_split(probed, 8):
        squares = sizes[some, None] - 2 * ranks[some] @ ranks.T + sizes
        squares[squares < 1e-11] = np.inf
        nearest = squares.argpartition(count)[:, :count]
        found = np.take_along_axis(squares, nearest, 1)
        rows.append(np.take_along_axis(nearest, found.argsort(), 1))
        distances.append(np.sort(found))
    return np.concatenate(rows), np.concatenate(distances)


def tight_clusters(cells: Cells) -> Sign | None:
    """A row's nearest few share its label, then comes a gap, and those beyond it do not.

    In an independent sample, the distance grows about as much with each doubling of the rank.
    """
    fine = [
        column
        for column, counts in enumerate(cells.value_counts)
        if len(counts) >= _FEWEST_VALUES and column not in cells.counters
    ]
    ranks, labels = cells.ranks[:_MOST_ROWS, fine], cells.labels[:_MOST_ROWS]
    # The clusters must be far smaller than a class, which is a cluster too.
    in_class = np.square(np.unique(labels, return_counts=True)[1]).sum() / len(labels)
    reach = int(min(512, in_class / 2))
    if len(fine) < _FEWEST_COLUMNS or reach < 16:
        return None
    probed = _some(np.arange(len(labels)), _PROBED_ROWS)
    rows, squares = _nearest(ranks, probed, reach)
    if not np.isfinite(squares).all():
        return None
    differ, logs = labels[rows] != labels[probed, None], np.log(squares)
    for inside in 2 ** np.arange(int(np.log2(reach // 16)) + 1):
        beyond, further = 4 * inside, 16 * inside
        leaving = np.median(logs[:, beyond - 1] - logs[:, inside - 1])
        outside = np.median(logs[:, further - 1] - logs[:, beyond - 1])
        near, far = differ[:, 0].mean(), differ[:, beyond:further].mean()
        told = near < far / 2 and is_far_below(near, far, far / len(probed))
        if told and leaving > _GAP * outside:
            return Sign(
                "The rows lie in many small clusters, as the visits of one patient or altered "
                f"copies do: {1 - near:.0%} share the label of their nearest row, but only "
                f"{1 - far:.0%} that of the rows just beyond their cluster.",
                "name the column that says whose each row is (--group, or groups=)",
            )
    return None
