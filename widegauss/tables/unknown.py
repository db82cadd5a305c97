"""Notices when new rows hold more unknown categories than the prior's rows would suggest."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd

from widegauss.data.tensors import UNKNOWN
from widegauss.tables.coding import find_column
from widegauss.tables.schema import Schema


class UnknownTexts:
    """Counts them in each column, over the pieces of one table."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.rows = schema, 0
        self.counts = np.zeros(len(schema.columns), np.int64)
        self.first: dict[int, str] = {}  # for a column's place, the cell as a message names it

    def add(self, frame: pd.DataFrame, codes: np.ndarray) -> None:
        self.rows += len(codes)
        for place, column in enumerate(self.schema.columns):
            if column.categories and len(rows := np.flatnonzero(codes[:, place] == UNKNOWN)):
                self.counts[place] += len(rows)
                cell = find_column(frame, column.name).iloc[rows[0]]
                self.first.setdefault(place, f"row {frame.index[rows[0]]} has {str(cell)!r}")

    def check(self, allowed: Collection[str] = ()) -> None:
        for place, cell in self.first.items():
            column, count = self.schema.columns[place], self.counts[place]
            if column.most_unknown is None:  # a model from before format 4
                share, spare = column.unlisted, 0
            else:
                share, spare = column.most_unknown, 3
            expected = share * self.rows
            if count > expected + 4 * math.sqrt(expected * (1 - share)) + spare:
                self.schema.doubts(allowed).raise_unless_allowed(
                    "new-categories",
                    f"{count:,} of the {self.rows:,} cells in the column {column.name!r} are "
                    f"categories that the network does not know ({cell}): spell them as they were "
                    "in training",
                )
