"""How a table's cells become numbers.

A schema is learned from the prior's rows alone. Any other row can be refused by it, but never
changes it, so a row's codes depend on that row and on nothing else that is counted.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from widegauss._utils.text import as_text
from widegauss.apps.tables.cells import (
    assumed_mark,
    by_either_mark,
    decimal_evidence,
    means_missing,
)
from widegauss.apps.tables.columns import (
    Column,
    distinct_cells,
    find_column,
    learn_columns,
    respellings,
)
from widegauss.data.tensors import UNKNOWN

__all__ = [
    "Column",
    "Schema",
    "default_names",
    "find_column",
    "learn_classes",
    "learn_columns",
    "numbered",
    "warn_of_odd_classes",
]


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    target: str
    classes: list[str]
    decimal: str | None = None  # as the prior's rows were read, or as declared
    group: str | None = None  # the column that names each row's group, which is no input
    separator: str | None = None  # of the training file, unless `decimal` was declared
    # The format of the model. In format 2, a file's other rows may settle what 1,234 means, and a
    # respelled category is unknown. Those models go on predicting so.
    version: int = 3

    def spec(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        columns = [Column(**column) for column in spec["columns"]]
        return cls(**{"version": 2, **spec, "columns": columns})

    def _decimal_evidence(self, frame: pd.DataFrame) -> tuple[str | None, set[str]]:
        numeric = [column.name for column in self.columns if column.is_numeric]
        return decimal_evidence(c for name in numeric for c in find_column(frame, name).unique())

    def with_decimal_of(self, frame: pd.DataFrame, separator: str) -> Self:
        """With the mark that the prior's rows are read with, if it makes a difference to them."""
        mark = self._decimal_evidence(frame)[0] or self.decimal_in(frame, separator)
        return replace(
            self, decimal=mark or self.decimal, separator=None if self.decimal else separator
        )

    def decimal_in(
        self, frame: pd.DataFrame, separator: str, earlier: str | None = None
    ) -> str | None:
        """The decimal mark for these rows of a file, whose rows above them gave `earlier`.

        It raises where the other rows would give a cell another value than it has alone.
        """
        if earlier is not None and (earlier == self.decimal or self.version == 2):
            return earlier
        shown, unclear = self._decimal_evidence(frame)
        shown = earlier or shown
        if not unclear or (shown and self.version == 2):
            return shown
        alone = self.decimal or assumed_mark(unclear, separator)
        thousands = "." if alone == "comma" else ","
        if not shown and self.separator not in (None, separator) and thousands in "".join(unclear):
            alone = None  # a file that another program wrote may have the other mark
        if not (shown or alone) or (shown and alone and shown != alone):
            example = min(unclear, key=lambda cell: ("," not in cell, cell))
            others = f", and the file's other numbers have a decimal {shown}" if shown else ""
            raise ValueError(
                f"the mark in {example!r} may stand before decimals or between thousands{others}: "
                "pass --decimal point or --decimal comma"
            )
        return shown or alone

    def code(self, frame: pd.DataFrame, decimal: str | None = None) -> np.ndarray:
        """[rows, columns]: numbers, days and codes, NaN where empty, UNKNOWN for a new category."""
        codes = np.full((len(frame), len(self.columns)), np.nan)
        for place, column in enumerate(self.columns):
            if column.needed:
                codes[:, place] = column.code(
                    find_column(frame, column.name),
                    decimal or "point",
                    match_respelled=self.version > 2,
                )
        return codes

    def warn_of_new_categories(self, unknown: np.ndarray, rows: int) -> None:
        """Where a column's count of `unknown` codes is more than the prior's rows would suggest."""
        for column, count in zip(self.columns, unknown, strict=True):
            expected = column.unlisted * rows
            deviation = math.sqrt(expected * (1 - column.unlisted))
            if column.categories and count > expected + 4 * deviation:
                warnings.warn(
                    f"{count:,} of the {rows:,} cells in the column {column.name!r} are categories "
                    "that the network does not know: are they spelled as they were in training?",
                    stacklevel=1,
                )

    def code_labels(self, labels: pd.Series) -> np.ndarray:
        codes = {name: code for code, name in enumerate(self.classes)}
        texts = list(_label_texts(labels))
        found = np.array([codes.get(text, UNKNOWN) for text in texts], np.int64)
        if len(others := np.flatnonzero(found == UNKNOWN)):
            warnings.warn(
                f"row {labels.index[others[0]]} has the {self.target!r} {texts[others[0]]!r}, "
                "which is none of the network's classes, so each such row counts as an error",
                stacklevel=1,
            )
        return found


def _label_texts(labels: pd.Series) -> Iterator[str]:
    places, distinct = distinct_cells(labels)
    texts = [*map(as_text, distinct), ""]
    for row, place in zip(labels.index, places, strict=True):
        if not texts[place]:
            raise ValueError(
                f"row {row} has no {labels.name!r}: label it, or delete it if it is no example "
                "(a row of units, say, or of totals)"
            )
        yield texts[place]


def warn_of_odd_classes(target: str, classes: Sequence[str]) -> None:
    """Of a class that looks like a missing label, or like another spelling of a class."""
    for name in filter(means_missing, classes):
        warnings.warn(
            f"{name!r} is a class of the target {target!r}: if it stands for a missing label, "
            "label or delete those rows",
            stacklevel=1,
        )
    if pair := respellings(classes):
        warnings.warn(
            f"{pair[0]!r} and {pair[1]!r} are two classes of the target {target!r}: if they are "
            "one, spell it in one way",
            stacklevel=1,
        )


def learn_classes(labels: pd.Series) -> list[str]:
    """The classes among the prior's rows, in order."""
    counts, name = Counter(_label_texts(labels)), labels.name
    numbers = {text: by_either_mark(text) for text in counts}
    quantities = [n for n in numbers.values() if n is not None and not math.isnan(n)]
    once = sum(count == 1 for count in counts.values()) / len(counts)
    numeric = 2 * len(quantities) > len(counts)
    if numeric and any(not n.is_integer() for n in quantities):
        continuous = len(counts) > 20 or once > 0.5
    else:
        continuous = len(counts) > 20 and once > (0.1 if numeric else 0.5)
    if continuous:
        raise ValueError(
            f"the target {name!r} is {'continuous' if numeric else 'a name for each row'}, with "
            f"{len(counts):,} values in {len(labels):,} rows, but certificates are for "
            "classification: cut it into classes, or declare them as data.classes in a recipe"
        )
    if len(counts) < 2:
        raise ValueError(
            f"the target {name!r} has one class in the prior's {len(labels):,} rows, "
            f"{next(iter(counts))!r}, but a classifier needs two or more"
        )
    warn_of_odd_classes(name, list(counts))
    if len(quantities) == len(counts):
        return sorted(counts, key=lambda text: numbers[text] or 0)
    return sorted(counts)


def default_names(count: int) -> list[str]:
    return [f"x{place}" for place in range(count)]


def numbered(x: np.ndarray, names: Sequence[str] | None = None) -> pd.DataFrame:
    """An array as a frame, with each of its rows flattened."""
    rows = x.reshape(len(x), math.prod(x.shape[1:]))
    if names is None:
        names = default_names(rows.shape[1])
    if rows.shape[1] != len(names):
        raise ValueError(f"each row has {rows.shape[1]} values, but there are {len(names)} columns")
    return pd.DataFrame(rows, columns=names)
