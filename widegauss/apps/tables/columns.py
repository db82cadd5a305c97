"""How one column of a table is read: as numbers, as dates or as categories."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from widegauss._utils import checks
from widegauss._utils.text import as_text, name_key
from widegauss.apps.tables import dates
from widegauss.apps.tables.cells import as_number, by_either_mark, loose_key, means_missing
from widegauss.data.tensors import UNKNOWN

_MOST_CATEGORIES = 100
# 12 kg, <5, USD 5, R$ 5, ="5" and '5, but not an identifier such as P001 or INV-7.
_NUMBERLIKE = re.compile(r"[-+<>~]?\d|([^\W\d]{0,6}[^\w#-]{1,3}-?|[A-Z]{3})\d[\d.,' ]*\D{0,4}$")


@dataclass(frozen=True)
class Column:
    name: str
    categories: list[str] | None = None  # None for numbers and dates; a text's code is its place
    constant: bool = False  # numbers that never varied, so the column might as well hold text
    date_format: str | None = None  # as pandas takes it
    unlisted: float = 0.0  # the share of the prior's rows whose text is not among the categories

    @property
    def needed(self) -> bool:
        return self.categories != []

    @property
    def is_numeric(self) -> bool:
        return self.categories is None and self.date_format is None

    def code(self, cells: pd.Series, decimal: str, *, match_respelled: bool) -> np.ndarray:
        if self.categories is not None:
            return self._categories(cells, self.categories, match_respelled)
        if self.date_format is not None:
            return self._days(cells, self.date_format)
        return self._numbers(cells, decimal)

    def _categories(self, cells: pd.Series, categories: list[str], match: bool) -> np.ndarray:
        codes = {"": math.nan} | {text: code for code, text in enumerate(categories)}
        commonest = {loose_key(text): text for text in reversed(categories)}
        respelled: dict[str, str] = {}

        def read(cell: object) -> float:
            text = as_text(cell)
            if text not in codes and (known := commonest.get(loose_key(text))):
                respelled[text] = known
                text = known if match else text
            return codes.get(text, UNKNOWN)

        found = _each_distinct(cells, read)
        if respelled:
            text, known = min(respelled.items())
            reading = "is read as" if match else "is unknown, unlike"
            warnings.warn(
                f"in the column {self.name!r}, {text!r} {reading} {known!r}: spell each category "
                "in one way",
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
            number = as_number(cell, decimal)
            return math.inf if number is None else number

        if _holds_numbers(cells):
            numbers = cells.to_numpy(np.float64, na_value=np.nan)
        else:
            numbers = _each_distinct(cells, read)
        strays = np.isinf(numbers)
        if not self.constant:
            self._refuse(cells, strays, "numbers", "a finite number")
        return np.where(strays, np.nan, numbers)

    def _refuse(self, cells: pd.Series, strays: np.ndarray, held: str, wanted: str) -> None:
        if strays.any():
            first = strays.argmax()
            raise ValueError(
                f"the column {self.name!r} holds {held}, but row {cells.index[first]} has "
                f"{str(cells.iloc[first])!r}, which is not {wanted}: mend or empty that cell, or "
                "train with the column as text (--text, or a frame's category dtype)"
            )


def _holds_numbers(cells: pd.Series) -> bool:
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
    places, distinct = distinct_cells(cells)
    counts: Counter[str] = Counter()
    for cell, count in zip(distinct, np.bincount(places[places >= 0]), strict=True):
        counts[as_text(cell)] += int(count)
    del counts[""]
    return counts


def respellings(texts: Sequence[str]) -> tuple[str, str] | None:
    """Two of `texts` that look like one name."""
    first: dict[str, str] = {}
    for text in texts:
        if (earlier := first.setdefault(loose_key(text), text)) != text:
            return earlier, text
    return None


def _text_column(name: str, cells: pd.Series) -> Column:
    """A text that occurs once teaches nothing, so a column of identifiers has no categories."""
    counts = _counts(cells)
    recurring = [text for text, count in counts.most_common(_MOST_CATEGORIES) if count > 1]
    if pair := respellings(recurring):
        warnings.warn(
            f"in the column {name!r}, {pair[0]!r} and {pair[1]!r} are two categories: if they are "
            "one, spell it in one way",
            stacklevel=1,
        )
    unlisted = counts.total() - sum(counts[text] for text in recurring)
    return Column(name, recurring, unlisted=unlisted / len(cells))


def _are_few(strays: int, cells: int) -> bool:
    """A few stray texts do not make a column one of categories: coding it will name them."""
    return strays <= max(2, 0.02 * cells)


def _date_column(name: str, counts: Counter[str]) -> Column | None:
    texts = [text for text in counts if not means_missing(text)]
    times = np.array([counts[text] for text in texts])
    readings = {form: dates.as_days(texts, form) for form in dates.likely_forms(texts)}
    strays = {form: times[np.isnan(days)].sum() for form, days in readings.items()}
    best = min(strays, key=strays.__getitem__, default=None)
    if best is None or not _are_few(strays[best], counts.total()):
        return None
    for form, days in readings.items():
        if strays[form] == strays[best] and (np.abs(days - readings[best]) > 0).any():
            warnings.warn(
                f"the dates in the column {name!r} are read as {best}, but may be {form}: write "
                "them as 2020-12-31",
                stacklevel=1,
            )
            break
    return Column(name, date_format=best)


def _learn_column(name: str, cells: pd.Series) -> Column:
    if _holds_numbers(cells.infer_objects()):
        return Column(name, constant=cells.nunique() < 2)
    counts = _counts(cells)
    readings = {text: by_either_mark(text) for text in counts}
    texts = [text for text, number in readings.items() if number is None]
    numbers = {n for n in readings.values() if n is not None and not math.isnan(n)}
    if not texts and (numbers or len(counts) < 2):
        return Column(name, constant=len(numbers) < 2)
    rare = _are_few(sum(counts[text] for text in texts), counts.total())
    if len(numbers) > max(1, len(texts)) and (rare or len(numbers) > 10 * len(texts)):
        return Column(name)
    if texts and (column := _date_column(name, counts)):
        return column
    numberlike = [text for text in texts if _NUMBERLIKE.match(text)]
    if len(numbers) > max(1, len(texts)) or len(numberlike) + len(numbers) > max(
        12, len(texts) / 2
    ):
        warnings.warn(
            f"the column {name!r} is read as categories, since {texts[0]!r} is not a number. If "
            "it holds quantities, write them as plain numbers, and dates as 2020-12-31; if not, "
            "declare it as text (--text, or a frame's category dtype)",
            stacklevel=2,
        )
    return _text_column(name, cells)


def learn_columns(frame: pd.DataFrame, text: Sequence[str] = ()) -> list[Column]:
    """From the prior's rows. The columns named in `text` are categories, whatever they hold."""
    declared = {find_column(frame, name).name for name in text}
    columns = []
    for name in frame.columns:
        cells = find_column(frame, name)
        if name in declared or isinstance(cells.dtype, pd.CategoricalDtype):
            columns.append(_text_column(name, cells))
        else:
            columns.append(_learn_column(name, cells))
    return columns
