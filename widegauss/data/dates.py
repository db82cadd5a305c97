"""Dates in a table's cells, as days since 1970-01-01."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

ISO = "ISO8601"
_SHORT_YEARS = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%d %b %y")  # never guessed
_SAMPLED = 12
_LONGEST = 64  # characters


def as_days(texts: Sequence[str], form: str) -> np.ndarray:
    """NaN where a text is in neither that form nor ISO's, which can be read in one way only."""
    cells = pd.Series(texts, dtype=object)
    # Pandas would take "now" and "2020" too.
    cells = cells.where(cells.str.contains(r"\d\D+\d|\D\d{4}$"))
    days = np.full(len(cells), np.nan)
    for each in dict.fromkeys((form, ISO)):
        times = pd.to_datetime(cells, format=each, errors="coerce", utc=True).dt.tz_localize(None)
        found = times.to_numpy("datetime64[us]") - np.datetime64(0, "us")
        days = np.where(np.isnan(days), found / np.timedelta64(1, "D"), days)
    return days


def likely_forms(texts: Sequence[str]) -> list[str]:
    """The forms that fit most of a few of these texts, with ISO's first."""
    some = [text[:_LONGEST] for text in texts[:: -(-len(texts) // _SAMPLED)]]
    if 2 * sum(any(map(str.isdigit, text)) for text in some) <= len(some):
        return []
    with warnings.catch_warnings(action="ignore"):  # that a guess goes against `dayfirst`
        guesses = [
            guess_datetime_format(t, dayfirst=first) for first in (False, True) for t in some
        ]
    # Nobody writes the day between the year and the month, or the month first with points.
    forms = [
        form
        for form in dict.fromkeys([ISO, *guesses, *_SHORT_YEARS])
        if form and not form.startswith("%m.%d") and (form[:2], form[3:5]) != ("%Y", "%d")
    ]
    return [form for form in forms if 2 * np.isnan(as_days(some, form)).sum() < len(some)]
