"""Tells rows that were copied, as by oversampling, from rows that recur by nature.

Rows recur by nature where there are few possible rows, and in a small share of most real tables.
`copied_rows` finds plain copies. The others find them in coarse columns, or with a row number.
"""

import math

import numpy as np
from torch import Tensor

from widegauss.audit.cells import Cells, Sign
from widegauss.data.examples import EXACT, LABEL, Examples

_FEWEST_ROWS, _RECURRING = 8, 0.2  # of a class's distinct rows, how many must recur
_FEWEST_MULTIPLES = 30  # so many counts have a common factor about once in 1e9 samples
_DISTINCT_ROWS, _PROBED_COLUMNS = 512, 1024
_SPARE_NATS = 20


def sign_of_copies(count: int) -> Sign:
    return Sign(
        f"{count:,} rows repeat others, as after oversampling or a join.",
        "certify the original rows, and steer training with class_weight or sample_weight",
    )


def _chance_could_repeat(rows: Tensor) -> bool:
    """Whether these distinct rows come from so few possible ones that they recur by chance."""
    columns = rows.cpu().reshape(len(rows), -1).double().numpy().T
    columns = columns[:: -(-len(columns) // _PROBED_COLUMNS)]
    entropy, continuous = 0.0, 0
    for column in columns:
        shares = np.unique(column, return_counts=True)[1] / len(column)
        entropy -= float(shares @ np.log(shares))
        continuous += len(shares) > 0.9 * len(column) and bool((column % 1).any())
    return continuous < 2 and entropy < math.log(len(rows)) + _SPARE_NATS


def copied_rows(examples: Examples) -> int:
    """How many rows repeat an earlier one, in the classes where that looks like copying."""
    keys = examples.row_keys.numpy()
    if len(np.unique(keys[:, EXACT])) == len(keys):
        return 0
    copies, by_label = 0, np.argsort(keys[:, LABEL], kind="stable")
    for rows in np.split(by_label, np.flatnonzero(np.diff(keys[by_label, LABEL])) + 1):
        _, firsts, counts = np.unique(keys[rows, EXACT], return_index=True, return_counts=True)
        if (counts > 1).sum() < max(_FEWEST_ROWS, _RECURRING * len(counts)):
            continue
        multiplied = len(counts) >= _FEWEST_MULTIPLES and np.gcd.reduce(counts) > 1
        distinct, _ = examples.fetch(examples.row_keys.new_tensor(rows[firsts[:_DISTINCT_ROWS]]))
        if multiplied or not _chance_could_repeat(distinct):
            copies += len(rows) - len(counts)
    return copies


_FEWEST_ORIGINALS = 5
_SHARE = 0.2  # of a class's rows, that must be copies; real tables have up to a tenth
_PAIRS, _FEWEST_PAIRS = 8192, 10
_EXCESS, _COARSE_EXCESS = 100, 8  # of equal rows, over what chance would give
_OWN_LABEL = 0.75  # of the rows that equal a copied one
_FEWEST_OVERSAMPLED, _NEARLY_ALL = 15, 0.75  # of a class's distinct rows, that recur
_PROBED_ROWS, _MOST_COMPARED = 32, 8192


def _chance_of_equal_rows(values: np.ndarray, ids: np.ndarray) -> float:
    """Were there no copies. It is estimated from how often unequal rows agree in each column.

    Each column may follow from one earlier column, as a name follows from a code.
    """
    first, second = np.random.default_rng(0).integers(len(ids), size=(2, _PAIRS))
    agree = (values[first] == values[second])[ids[first] != ids[second]].astype(np.float32)
    together = agree.T @ agree
    alone = together.diagonal()
    given_another = np.triu(together / np.where(alone < _FEWEST_PAIRS, np.inf, alone)[:, None], 1)
    chances = np.maximum((alone + 1) / (len(agree) + 1), given_another.max(0))
    return float(chances.prod(dtype=np.float64))


def _stand_alone(recurring: np.ndarray, distinct: np.ndarray) -> bool:
    """Where rows recur by chance, there are also rows that differ from them in one column only."""
    probed, others = recurring[:_PROBED_ROWS], distinct[:_MOST_COMPARED]
    accompanied = sum(((others != row).sum(1) == 1).any() for row in probed)
    return bool(accompanied < len(probed) / 2)


def _count(cells: Cells, values: np.ndarray, ids: np.ndarray) -> int:
    """`ids` number the distinct rows of `values`."""
    copies, in_all = 0, np.bincount(ids)
    for rows in cells.classes():
        own, firsts, counts = np.unique(ids[rows], return_index=True, return_counts=True)
        # A copy keeps its label, and the commonest row may be a blank one that recurs by nature.
        recurs = (counts > 1) & (counts > _OWN_LABEL * in_all[own])
        extra = np.sort(counts[recurs] - 1)
        if len(extra) < _FEWEST_ORIGINALS or extra[:-1].sum() < _SHARE * len(rows):
            continue
        equal = (extra * (extra + 1.0)).sum() / len(rows) ** 2
        chance, distinct = _chance_of_equal_rows(values[rows], ids[rows]), values[rows[firsts]]
        # In coarse columns the excess is smaller. But oversampling repeats nearly every row of a
        # class, and far more often than those of other classes recur.
        others = np.bincount(np.delete(ids, rows)).astype(float)
        in_others = (others @ (others - 1) + 1) / max(1, others.sum()) ** 2
        oversampled = len(extra) >= max(_FEWEST_OVERSAMPLED, _NEARLY_ALL * len(own))
        if (oversampled and equal > _COARSE_EXCESS * max(chance, in_others)) or (
            equal > _EXCESS * chance and _stand_alone(distinct[recurs], distinct)
        ):
            copies += int(extra.sum())
    return copies


def count_copies(cells: Cells) -> int:
    """How many rows repeat an earlier one, in the classes where chance cannot explain it."""
    return _count(cells, cells.values, np.unique(cells.keys, return_inverse=True)[1])


def numbered_copies(cells: Cells) -> Sign | None:
    if not 0 < len(cells.counters) < len(cells.names):
        return None
    values = np.delete(cells.values, cells.counters, 1)
    ids = np.unique(values, axis=0, return_inverse=True)[1].reshape(-1)
    if not (copies := _count(cells, values, ids)):
        return None
    names = " and ".join(cells.names[column] for column in cells.counters)
    return Sign(
        f"{copies:,} rows repeat others in all but the column {names}, which numbers the rows.",
        "certify the original rows, without that column (--drop)",
    )
