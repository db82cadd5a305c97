"""The nearest rows of a row, and a second opinion on whether some likeness of rows matters."""

from collections.abc import Callable

import numpy as np

from widegauss.audit.cells import MOST_CELLS, Cells

Barred = Callable[[np.ndarray], np.ndarray]  # for some rows, which of all rows may not be nearest
_PROBED_ROWS, _PROBED_PAIRS = 2048, 2**24


def spread(numbers: np.ndarray, most: int) -> np.ndarray:
    return numbers[:: -(-len(numbers) // most)]


def nearest_rows(
    points: np.ndarray, probed: np.ndarray, count: int, barred: Barred | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """[probed, count]: the nearest rows that are not equal to each, and their squared distances."""
    sizes, rows, distances = np.square(points).sum(1), [], []
    for some in np.array_split(probed, -(-len(probed) * len(points) // MOST_CELLS)):
        squares = sizes[some, None] - 2 * points[some] @ points.T + sizes
        squares[squares < 1e-11] = np.inf
        if barred is not None:
            squares[barred(some)] = np.inf
        nearest = squares.argpartition(count - 1)[:, :count]
        found = np.take_along_axis(squares, nearest, 1)
        rows.append(np.take_along_axis(nearest, found.argsort(), 1))
        distances.append(np.sort(found))
    return np.concatenate(rows), np.concatenate(distances)


def nearest_errs(cells: Cells, rows: np.ndarray, barred: Barred | None = None) -> np.ndarray:
    """For some of `rows`, always the same: whether the nearest row has another label."""
    probed = spread(rows, int(np.clip(_PROBED_PAIRS // len(cells.labels), 128, _PROBED_ROWS)))
    nearest = nearest_rows(cells.ranks, probed, 1, barred)[0][:, 0]
    return np.asarray(cells.labels[nearest] != cells.labels[probed])
