"""Decides, from the prior's rows, whether each column holds numbers, dates or categories."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from widegauss._utils.text import as_text
from widegauss.data.rounded import MANY
from widegauss.tables import dates, spellings, units
from widegauss.tables.cells import by_either_mark, means_missing
from widegauss.tables.coding import Column, distinct_cells, find_column, holds_numbers

_MOST_CATEGORIES = 100
_FEW_VALUES = 12  # so few can be a set of levels, whatever they look like
_AS_TEXT = "declare the column as text (--text, or a frame's category dtype)"


def _counts(cells: pd.Series) -> Counter[str]:
    """Of the texts that are not empty, in the order in which they first appear."""
    places, distinct = distinct_cells(cells)
    counts: Counter[str] = Counter()
    for cell, count in zip(distinct, np.bincount(places[places >= 0]), strict=True):
        counts[as_text(cell)] += int(count)
    del counts[""]
    return counts


def _first_cell(cells: pd.Series, text: str) -> str:
    """As a message names it."""
    row = next(row for row, cell in cells.items() if as_text(cell) == text)
    return f"row {row} has {text!r}"


def _is_mostly_unique(counts: Sequence[int]) -> bool:
    return 2 * counts.count(1) > sum(counts)


def _holders(cells: pd.Series, groups: Tensor, listed: Collection[str]) -> Counter[str]:
    """How many groups have each of the `listed` texts, in any spelling that is not listed too."""
    places, distinct = distinct_cells(cells)
    usual = {spellings.loose_key(text): text for text in listed}
    texts = [*map(as_text, distinct), ""]
    names = [text if text in listed else usual.get(spellings.loose_key(text), "") for text in texts]
    pairs = {(names[place], group) for place, group in zip(places, groups.tolist(), strict=True)}
    return Counter(name for name, _ in pairs)


def _text_column(
    name: str, cells: pd.Series, counts: Counter[str], groups: Tensor | None
) -> Column:
    """A rare text may name a person, and must not be published with the model.

    Where most cells are rare, the column names people or things, and so do its common texts.
    """
    holders = counts if groups is None else _holders(cells, groups, counts)
    common = [text for text, _ in counts.most_common() if holders[text] >= MANY]
    rows, in_common = len(cells), sum(counts[text] for text in common)
    in_rare = counts.total() - in_common
    if not common or in_rare > in_common:
        return Column(name, [], unlisted=counts.total() / rows)
    # Beside one common text, such as "not given", the others may still be identifiers.
    one_only = len(counts) - len(common) > _FEW_VALUES and in_rare > in_common - counts[common[0]]
    listed = common[: 1 if one_only else _MOST_CATEGORIES]
    unlisted = counts.total() - sum(counts[text] for text in listed)
    # A new row is as likely to be unknown as one of these would be, were it left out.
    least = max([MANY, *(holders[text] + 1 for text in common[len(listed) :])])
    rare = sum(count for text, count in counts.items() if holders[text] <= least)
    most_unknown = min(1.0, (rare + 4 * math.sqrt(rare) + 10) / rows)
    return Column(name, listed, unlisted=unlisted / rows, most_unknown=most_unknown)


def _are_few(strays: int, cells: int) -> bool:
    """A few stray texts do not make a column one of categories: coding it will name them."""
    return strays <= max(2, 0.02 * cells)


def _date_column(cells: pd.Series, counts: Counter[str], order: str | None) -> Column | None:
    texts = [text for text in counts if not means_missing(text)]
    times = np.array([counts[text] for text in texts])
    readings = {form: dates.as_days(texts, form) for form in dates.likely_forms(texts)}
    strays = {form: times[np.isnan(days)].sum() for form, days in readings.items()}
    if not strays or not _are_few(min(strays.values()), counts.total()):
        return None
    fitting = [form for form in strays if strays[form] == min(strays.values())]
    best, *others = [form for form in fitting if dates.order_of(form) == order] or fitting
    for form in others:
        if len(differing := np.flatnonzero(np.abs(readings[form] - readings[best]) > 0)):
            raise ValueError(
                f"in the column {cells.name!r}, {_first_cell(cells, texts[differing[0]])}, and "
                "none of the prior's rows shows whether the day or the month comes first: pass "
                "--dates day-first or --dates month-first, or give a frame's column a date dtype"
            )
    return Column(str(cells.name), date_format=best)


def _unit_column(name: str, counts: Counter[str]) -> Column | None:
    """If all but a few of the cells are numbers with one unit."""
    by_unit: dict[str, list[str]] = {}
    for text in counts:
        if (parts := units.split_unit(text)) and by_either_mark(parts[0]) is not None:
            by_unit.setdefault(parts[1], []).append(text)
    if not by_unit:
        return None
    unit, fitting = max(by_unit.items(), key=lambda item: len(item[1]))
    strays = {text for text in counts if not means_missing(text) and text != "0"} - set(fitting)
    rare = _are_few(sum(counts[text] for text in strays), counts.total())
    return Column(name, unit=unit) if rare and len(fitting) > max(1, len(strays)) else None


def _learn_column(
    name: str, cells: pd.Series, date_order: str | None, groups: Tensor | None
) -> Column:
    if holds_numbers(cells.infer_objects()):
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
    if texts and (column := _date_column(cells, counts, date_order) or _unit_column(name, counts)):
        return column
    quantities = list(filter(units.looks_like_a_quantity, texts))
    mostly_numbers = len(numbers) > max(1, len(texts))
    if texts and (
        mostly_numbers or len(quantities) + len(numbers) > max(_FEW_VALUES, len(texts) / 2)
    ):
        raise ValueError(
            f"the column {name!r} seems to hold quantities, but "
            f"{_first_cell(cells, (quantities or texts)[0])}: write numbers in one unit, and dates "
            f"as 2020-12-31, or {_AS_TEXT}, or leave it out (--drop)"
        )
    if not _is_mostly_unique(list(counts.values())):
        counts = spellings.merged(counts, f"the column {name!r}", _AS_TEXT)
    return _text_column(name, cells, counts, groups)


def learn_columns(
    frame: pd.DataFrame,
    text: Sequence[str] = (),
    date_order: str | None = None,
    groups: Tensor | None = None,
) -> list[Column]:
    """The columns named in `text` are categories, whatever they hold and just as they are spelled.

    `date_order` is for the dates that do not show it themselves. `groups` numbers each row's group.
    """
    declared = {find_column(frame, name).name for name in text}
    columns = []
    for name in frame.columns:
        cells = find_column(frame, name)
        if name in declared or isinstance(cells.dtype, pd.CategoricalDtype):
            columns.append(_text_column(name, cells, _counts(cells), groups))
        else:
            columns.append(_learn_column(name, cells, date_order, groups))
    return columns
