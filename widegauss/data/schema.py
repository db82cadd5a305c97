"""How a table's cells become numbers.

A schema is learned from the prior's rows alone. Any other row can be refused by it, but never
changes it, so a row's codes depend on that row and on nothing else that is counted.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from widegauss._utils import checks
from widegauss.data.cells import as_number, as_text, by_either_mark, decimal_mark, name_key
from widegauss.data.examples import UNKNOWN

_MOST_CATEGORIES = 100
_STARTS_AS_NUMBER = re.compile(r"[-+<>~]?\d")


@dataclass(frozen=True)
class Column:
    name: str
    categories: list[str] | None = None  # None for numbers; a text's code is its place here
    constant: bool = False  # numbers that never varied, so the column might as well hold text

    @property
    def needed(self) -> bool:
        return self.categories != []

    def code(self, cells: pd.Series, decimal: str) -> np.ndarray:
        if self.categories is None:
            return self._numbers(cells, decimal)
        codes = {"": math.nan} | {text: code for code, text in enumerate(self.categories)}
        return _each_distinct(cells, lambda cell: codes.get(as_text(cell), UNKNOWN))

    def _numbers(self, cells: pd.Series, decimal: str) -> np.ndarray:
        def read(cell: object) -> float:
            number = as_number(cell, decimal)
            return math.inf if number is None else number

        if _holds_numbers(cells):
            numbers = cells.to_numpy(np.float64, na_value=np.nan)
        else:
            numbers = _each_distinct(cells, read)
        strays = np.isinf(numbers)
        if strays.any() and not self.constant:
            first = strays.argmax()
            raise ValueError(
                f"the column {self.name!r} holds numbers, but row {cells.index[first]} has "
                f"{str(cells.iloc[first])!r}, which is not a finite number: mend or empty that "
                "cell, or train with the column as text (--text, or a frame's category dtype)"
            )
        return np.where(strays, np.nan, numbers)


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    target: str
    classes: list[str]
    decimal: str | None = None  # as declared, for a file that does not show its own

    def spec(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        return cls(**{**spec, "columns": [Column(**column) for column in spec["columns"]]})

    def decimal_in(self, frame: pd.DataFrame, separator: str) -> str | None:
        """The decimal mark that these rows of a file show, if any."""
        numeric = [column.name for column in self.columns if column.categories is None]
        cells = (cell for name in numeric for cell in find_column(frame, name).unique())
        return decimal_mark(cells, separator, self.decimal)

    def code(self, frame: pd.DataFrame, decimal: str | None = None) -> np.ndarray:
        """[rows, columns]: numbers and codes, NaN where empty, UNKNOWN for a new category."""
        codes = np.full((len(frame), len(self.columns)), np.nan)
        for place, column in enumerate(self.columns):
            if column.needed:
                codes[:, place] = column.code(find_column(frame, column.name), decimal or "point")
        return codes

    def code_labels(self, labels: pd.Series) -> np.ndarray:
        codes = {name: code for code, name in enumerate(self.classes)}
        return np.array([codes.get(text, UNKNOWN) for text in _label_texts(labels)], np.int64)


def _holds_numbers(cells: pd.Series) -> bool:
    return cells.dtype.kind in "biuf"


def _distinct(cells: pd.Series) -> tuple[np.ndarray, list[object]]:
    """Each cell's place among the distinct values, which is -1 if it is missing, and those."""
    try:
        places, values = pd.factorize(cells)
    except TypeError as error:
        raise TypeError(
            f"in the column {cells.name!r}, each argument must be a string or a number: {error}"
        ) from None
    return places, values.tolist()


def _each_distinct(cells: pd.Series, read: Callable[[object], float]) -> np.ndarray:
    places, distinct = _distinct(cells)
    return np.array([*map(read, distinct), math.nan])[places]


def find_column(frame: pd.DataFrame, name: str) -> pd.Series:
    names = list(frame.columns)
    places = [place for place, other in enumerate(names) if other == name]
    if not places:
        places = [place for place, other in enumerate(names) if name_key(other) == name_key(name)]
    if not places:
        raise ValueError(f"the table has no column {name!r}.{checks.nearest(name, names)}")
    if len(places) > 1:
        raise ValueError(f"the table has {len(places)} columns named {name!r}: rename them")
    return frame.iloc[:, places[0]]


def _counts(cells: pd.Series) -> Counter[str]:
    """Of the texts that are not empty, in the order in which they first appear."""
    places, distinct = _distinct(cells)
    counts: Counter[str] = Counter()
    for cell, count in zip(distinct, np.bincount(places[places >= 0]), strict=True):
        counts[as_text(cell)] += int(count)
    del counts[""]
    return counts


def _text_column(name: str, counts: Counter[str]) -> Column:
    """A text that occurs once teaches nothing, so a column of identifiers has no categories."""
    recurring = [text for text, count in counts.most_common(_MOST_CATEGORIES) if count > 1]
    return Column(name, recurring)


def _learn_column(name: str, cells: pd.Series) -> Column:
    if _holds_numbers(cells.infer_objects()):
        return Column(name, constant=cells.nunique() < 2)
    counts = _counts(cells)
    readings = {text: by_either_mark(text) for text in counts}
    texts = [text for text, number in readings.items() if number is None]
    numbers = {n for n in readings.values() if n is not None and not math.isnan(n)}
    if not texts and (numbers or len(counts) < 2):
        return Column(name, constant=len(numbers) < 2)
    # A few stray texts do not make a column one of categories: coding it will name them.
    rare = sum(counts[text] for text in texts) <= max(2, 0.02 * counts.total())
    if len(numbers) > max(1, len(texts)) and (rare or len(numbers) > 10 * len(texts)):
        return Column(name)
    numberlike = [text for text in texts if _STARTS_AS_NUMBER.match(text)]
    if len(numbers) > max(1, len(texts)) or len(numberlike) + len(numbers) > max(
        12, len(texts) / 2
    ):
        warnings.warn(
            f"the column {name!r} is read as categories, since {texts[0]!r} is not a number. If "
            "it holds quantities, write them as plain numbers; if not, declare it as text "
            "(--text, or a frame's category dtype)",
            stacklevel=2,
        )
    return _text_column(name, counts)


def learn_columns(frame: pd.DataFrame, text: Sequence[str] = ()) -> list[Column]:
    """From the prior's rows. The columns named in `text` are categories, whatever they hold."""
    declared = {find_column(frame, name).name for name in text}
    columns = []
    for name in frame.columns:
        cells = find_column(frame, name)
        if name in declared or isinstance(cells.dtype, pd.CategoricalDtype):
            columns.append(_text_column(name, _counts(cells)))
        else:
            columns.append(_learn_column(name, cells))
    return columns


def _label_texts(labels: pd.Series) -> Iterator[str]:
    places, distinct = _distinct(labels)
    texts = [*map(as_text, distinct), ""]
    for row, place in zip(labels.index, places, strict=True):
        if not texts[place]:
            raise ValueError(
                f"row {row} has no {labels.name!r}: label it, or delete it if it is no example "
                "(a row of units, say, or of totals)"
            )
        yield texts[place]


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
