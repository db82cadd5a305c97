"""Tells rows that were copied, as by oversampling, from rows that recur by nature.

Rows recur by nature where there are few possible rows, and in a small share of most real tables.
"""

import math

import numpy as np
from torch import Tensor

from widegauss.data.examples import EXACT, LABEL, Examples

_FEWEST_ROWS, _SHARE = 8, 0.2  # of a class's distinct rows, how many must recur
_FEWEST_MULTIPLES = 30  # so many counts have a common factor about once in 1e9 samples
_PROBED_ROWS, _PROBED_COLUMNS = 512, 1024
_SPARE_NATS = 20


class RepeatsWarning(UserWarning):
    """Rows seem to be copies of each other, and copies are not independent examples."""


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
        if (counts > 1).sum() < max(_FEWEST_ROWS, _SHARE * len(counts)):
            continue
        multiplied = len(counts) >= _FEWEST_MULTIPLES and np.gcd.reduce(counts) > 1
        distinct, _ = examples.fetch(examples.row_keys.new_tensor(rows[firsts[:_PROBED_ROWS]]))
        if multiplied or not _chance_could_repeat(distinct):
            copies += len(rows) - len(counts)
    return copies
