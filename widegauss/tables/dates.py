"""Dates in a table's cells, as days since 1970-01-01."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

ISO = "ISO8601"
DATE_ORDERS = ("day-first", "month-first")
_SHORT_YEARS = ("%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%d %b %y")  # which pandas never proposes
_DAY_AND_MONTH = re.compile(r"(%[dm])(\W+)(%[dm])")
# Three numbers, a month's name before a number, or 2020-12. Pandas would take "now" and 2020 too.
_DATELIKE = re.compile(r"\d\D+\d+\D+\d|[A-Za-z]{3}\W*\d\d|^\d{4}[-/]\d\d$")
_SAMPLED = 12
_LONGEST = 64  # characters


def _is_datelike(text: str) -> bool:
    return len(text) <= _LONGEST and _DATELIKE.search(text) is not None


def as_days(texts: Sequence[str], form: str) -> np.ndarray:
    """NaN where a text is in neither that form nor ISO's, which can be read in one way only."""
    cells = pd.Series([text if _is_datelike(text) else None for text in texts], dtype=object)
    days = np.full(len(cells), np.nan)
    for each in dict.fromkeys((form, ISO)):
        times = pd.to_datetime(cells, format=each, errors="coerce", utc=True).dt.tz_localize(None)
        found = times.to_numpy("datetime64[us]") - np.datetime64(0, "us")
        days = np.where(np.isnan(days), found / np.timedelta64(1, "D"), days)
    return days


def order_of(form: str) -> str:
    return DATE_ORDERS[form.find("%m") < form.find("%d")]


def likely_forms(texts: Sequence[str]) -> list[str]:
    """The forms that fit most of a few of these texts, with ISO's first."""
    sampled = texts[:: -(-len(texts) // _SAMPLED)]
    some = list(filter(_is_datelike, sampled))
    if 2 * len(some) <= len(sampled):
        return []
    with warnings.catch_warnings(action="ignore"):  # that a guess goes against `dayfirst`
        guesses = [
            guess_datetime_format(t, dayfirst=first) for first in (False, True) for t in some
        ]
    forms = [form for form in [ISO, *guesses, *_SHORT_YEARS] if form]
    forms += [_DAY_AND_MONTH.sub(r"\3\2\1", form) for form in forms]
    # Nobody writes the day between the year and the month.
    forms = [form for form in dict.fromkeys(forms) if (form[:2], form[3:5]) != ("%Y", "%d")]
    return [form for form in forms if 2 * np.isnan(as_days(some, form)).sum() < len(some)]
