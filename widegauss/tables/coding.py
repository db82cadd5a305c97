"""Turns the cells of one column into numbers, days or the codes of categories."""

import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from widegauss._utils import checks
from widegauss._utils.text import as_text, name_key
from widegauss.data.tensors import UNKNOWN
from widegauss.tables import dates, units
from widegauss.tables.cells import as_number, means_missing
from widegauss.tables.spellings import loose_key, surely_one


@dataclass(frozen=True)
class Column:
    name: str
    categories: list[str] | None = None  # None for numbers and dates; a text's code is its place
    constant: bool = False  # numbers that never varied, so the column might as well hold text
    date_format: str | None = None  # as pandas takes it
    unlisted: float = 0.0  # the share of the prior's rows whose text is not among the categories
    # The largest share of unknown texts among new rows that the prior's rows leave plausible.
    most_unknown: float | None = field(default=None, compare=False)
    unit: str | None = None  # of numbers, as `units.split_unit` gives it

    @property
    def needed(self) -> bool:
        return self.categories != []

    @property
    def is_numeric(self) -> bool:
        return self.categories is None and self.date_format is None

    def without_unit(self, cell: object) -> object:
        return cell if self.unit is None else units.without_unit(as_text(cell), self.unit)

    def code(self, cells: pd.Series, decimal: str, *, match_respelled: bool) -> np.ndarray:
        if self.categories is not None:
            return self._categories(cells, self.categories, match_respelled)
        if self.date_format is not None:
            return self._days(cells, self.date_format)
        return self._numbers(cells, decimal)

    def _categories(self, cells: pd.Series, categories: list[str], match: bool) -> np.ndarray:
        codes = {"": math.nan} | {text: code for code, text in enumerate(categories)}
        commonest = {loose_key(text): text for text in reversed(categories)}
        unmatched: dict[str, str] = {}

        def read(cell: object) -> float:
            text = as_text(cell)
            if text not in codes and (known := commonest.get(loose_key(text))):
                if match:
                    return codes[known]
                unmatched[text] = known
            return codes.get(text, UNKNOWN)

        found = _each_distinct(cells, read)
        if unmatched:
            text, known = min(unmatched.items())
            warnings.warn(
                f"in the column {self.name!r}, {text!r} is unknown, unlike {known!r}: spell each "
                "category in one way",
                stacklevel=1,
            )
        return found

    def _days(self, cells: pd.Series, form: str) -> np.ndarray:
        places, distinct = distinct_cells(cells)
        texts = [*map(as_text, distinct), ""]
        days = dates.as_days(texts, form)
        strays = np.isnan(days) & ~np.array([*map(means_missing, texts)])
        self._refuse(cells, strays[places], "dates", f"a date in the form {form}")
        return days[places]

    def _numbers(self, cells: pd.Series, decimal: str) -> np.ndarray:
        def read(cell: object) -> float:
            bare = self.without_unit(cell)
            number = None if bare is None else as_number(bare, decimal)
            return math.inf if number is None else number

        if self.unit is None and holds_numbers(cells):
            numbers = cells.to_numpy(np.float64, na_value=np.nan)
        else:
            numbers = _each_distinct(cells, read)
        strays = np.isinf(numbers)
        if not self.constant:
            wanted = "a finite number"
            if self.unit is not None:
                wanted += f" such as {self.unit.replace('#', '5')}"
            if decimal == "comma":
                wanted += " with a decimal comma"
            self._refuse(cells, strays, "numbers", wanted)
        return np.where(strays, np.nan, numbers)

    def _refuse(self, cells: pd.Series, strays: np.ndarray, held: str, wanted: str) -> None:
        if strays.any():
            first = strays.argmax()
            raise ValueError(
                f"the column {self.name!r} holds {held}, but row {cells.index[first]} has "
                f"{str(cells.iloc[first])!r}, which is not {wanted}: mend or empty that cell, or "
                "train with the column as text (--text, or a frame's category dtype)"
            )


def holds_numbers(cells: pd.Series) -> bool:
    return cells.dtype.kind in "biuf"


def distinct_cells(cells: pd.Series) -> tuple[np.ndarray, list[object]]:
    """Each cell's place among the distinct values, which is -1 if it is missing, and those."""
    try:
        places, values = pd.factorize(cells)
    except TypeError as error:
        raise TypeError(
            f"in the column {cells.name!r}, each argument must be a string or a number: {error}"
        ) from None
    return places, values.tolist()


def _each_distinct(cells: pd.Series, read: Callable[[object], float]) -> np.ndarray:
    places, distinct = distinct_cells(cells)
    return np.array([*map(read, distinct), math.nan])[places]


def codes_by_content(cells: pd.Series) -> np.ndarray:
    """A code for every text, in an order that neither the rows nor the alphabet give.

    Mostly unique texts are all NaN, so that copies of a row under new names are still copies.
    """
    texts = _each_distinct(cells, lambda cell: _checksum(as_text(cell)))
    filled = ~np.isnan(texts)
    _, codes, counts = np.unique(texts[filled], return_inverse=True, return_counts=True)
    texts[filled] = np.nan if 2 * (counts == 1).sum() > len(codes) else codes
    return texts


def _checksum(text: str) -> float:
    """Of 48 bits, which a float holds. A short code in another case may be another name."""
    name = loose_key(text) if surely_one(text, text.swapcase()) else text
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return float(int.from_bytes(digest[:6])) if text else math.nan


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
