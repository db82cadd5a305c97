"""How a table's cells become numbers.

A schema is learned from the prior's rows alone. Any other row can be refused by it, but never
changes it, so a row's codes depend on that row and on nothing else that is counted.
"""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from widegauss._utils.text import as_text
from widegauss.data.tensors import UNKNOWN
from widegauss.tables.cells import (
    assumed_mark,
    by_either_mark,
    decimal_evidence,
    means_missing,
)
from widegauss.tables.coding import Column, codes_by_content, distinct_cells, find_column
from widegauss.tables.columns import learn_columns
from widegauss.tables.doubts import Doubts
from widegauss.tables.spellings import loose_key, merged, respellings, surely_one

__all__ = [
    "Column",
    "Schema",
    "check_distinct_classes",
    "default_names",
    "find_column",
    "learn_classes",
    "learn_columns",
    "numbered",
]
_DECLARE = "train with all the classes declared (--classes, once for each)"


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    target: str
    classes: list[str]
    decimal: str | None = None  # as the prior's rows were read, or as declared
    group: str | None = None  # the column that names each row's group, which is no input
    separator: str | None = None  # of the training file, unless `decimal` was declared
    # The format of the model. In format 2, a file's other rows may settle what 1,234 means, and a
    # respelled category is unknown. Up to format 3, a label is read just as it is spelled, and
    # doubts about a file only warn. Those models go on reading so.
    version: int = 5

    def spec(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        columns = [Column(**column) for column in spec["columns"]]
        return cls(**{"version": 2, **spec, "columns": columns})

    def doubts(self, allowed: Collection[str] = ()) -> Doubts:
        return Doubts(allowed, only_warn=self.version < 4)

    def _decimal_evidence(self, frame: pd.DataFrame) -> tuple[str | None, set[str]]:
        return decimal_evidence(
            str(column.without_unit(cell))
            for column in self.columns
            if column.is_numeric
            for cell in find_column(frame, column.name).unique()
        )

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

    def with_all_texts(self, frame: pd.DataFrame, codes: np.ndarray) -> np.ndarray | None:
        """What `code` gave, for the audit. It also sees rare texts, such as a patient's name."""
        texts = [i for i, column in enumerate(self.columns) if column.categories is not None]
        if not texts:
            return None
        codes = codes.copy()
        for place in texts:
            codes[:, place] = codes_by_content(find_column(frame, self.columns[place].name))
        return codes

    def code_labels(self, labels: pd.Series) -> np.ndarray:
        """A label that is none of the classes is UNKNOWN, and so counts as an error."""
        codes = {name: code for code, name in enumerate(self.classes)}
        texts = _label_texts(labels)
        if self.version > 3:
            _refuse_missing_labels(labels, texts, declared=self.classes)
            classes = {loose_key(name): name for name in reversed(self.classes)}
            for text in set(texts) - set(codes):
                if (name := classes.get(loose_key(text))) and surely_one(name, text):
                    codes[text] = codes[name]
        found = np.array([codes.get(text, UNKNOWN) for text in texts], np.int64)
        if len(others := np.flatnonzero(found == UNKNOWN)):
            warnings.warn(
                f"row {labels.index[others[0]]} has the {self.target!r} {texts[others[0]]!r}, "
                "which is none of the network's classes, so each such row counts as an error",
                stacklevel=1,
            )
        return found


def _label_texts(labels: pd.Series) -> list[str]:
    places, distinct = distinct_cells(labels)
    spelled = [*map(as_text, distinct), ""]
    texts = [spelled[place] for place in places]
    if "" in texts:
        raise ValueError(
            f"row {labels.index[texts.index('')]} has no {labels.name!r}: label it, or delete it "
            "if it is no example (a row of units, say, or of totals)"
        )
    return texts


def _refuse_missing_labels(
    labels: pd.Series, texts: list[str], declared: Sequence[str] = (), how: str = _DECLARE
) -> None:
    known = set(map(loose_key, declared))
    for text in dict.fromkeys(texts):
        if means_missing(text) and loose_key(text) not in known:
            raise ValueError(
                f"row {labels.index[texts.index(text)]} has the {labels.name!r} {text!r}, which "
                f"stands for a missing label: label or delete such rows. If it is a class, {how}"
            )


def check_distinct_classes(labels: pd.Series) -> None:
    """For the estimator, which must predict each label as it is given, and so cannot merge two."""
    texts, how = [str(label) for label in labels], "give y the category dtype"
    _refuse_missing_labels(labels, texts, how=how)
    for usual, text in respellings(dict.fromkeys(texts)):
        raise ValueError(
            f"row {labels.index[texts.index(text)]} has the {labels.name!r} {text!r}, and another "
            f"has {usual!r}: spell that class in one way. If they are two classes, {how}"
        )


def learn_classes(labels: pd.Series) -> list[str]:
    """The classes among the prior's rows, in order."""
    texts, name = _label_texts(labels), labels.name
    counts = Counter(texts)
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
            "classification: cut it into classes, or declare them with --classes"
        )
    _refuse_missing_labels(labels, texts)
    counts = merged(counts, f"the target {name!r}", _DECLARE)
    if len(counts) < 2:
        raise ValueError(
            f"the target {name!r} has one class in the prior's {len(labels):,} rows, "
            f"{next(iter(counts))!r}, but a classifier needs two or more"
        )
    if len(quantities) == len(numbers):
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
