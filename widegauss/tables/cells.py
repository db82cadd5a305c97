"""What one cell of a table says: a number, a text, or nothing."""

import math
import re
import unicodedata
from collections.abc import Iterable

DECIMAL_MARKS = ("point", "comma")
# In a column of numbers, these stand for an empty cell. Among texts they are texts.
_NO_NUMBER = {"", "?", ".", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "unknown"}
_FLAGS = {"false": 0.0, "true": 1.0}
_NUMBER = (
    r"(?:\d+|(?!0)\d{{1,3}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}|(?={mark}\d))"
    r"(?:{mark}\d*)?(?:e[+-]?\d+)?"
)
_UNSIGNED = {
    "point": re.compile(_NUMBER.format(group=", '’", mark=r"\.")),
    "comma": re.compile(_NUMBER.format(group=". '’", mark=",")),
}
_TO_PYTHON = {"point": str.maketrans("", "", ", '’"), "comma": str.maketrans(",", ".", ". '’")}
_NEGATIVE = re.compile(r"-(.+)|(.+)-|\((.+)\)")
_SIGNED = re.compile(r"[+-]\d+(\.\d+)?")
_CURRENCY = "$€£¥₹ "


def means_missing(text: str) -> bool:
    return text.lower() in _NO_NUMBER


def as_number(cell: object, decimal: str) -> float | None:
    """NaN for an empty cell, and None for one that holds no finite number."""
    if decimal == "point" or not isinstance(cell, str):
        try:
            plain = float(cell)  # type: ignore[arg-type]
        except (ValueError, TypeError, OverflowError):
            pass
        else:
            return None if math.isinf(plain) or "_" in str(cell) else plain
    text = unicodedata.normalize("NFKC", str(cell)).replace("−", "-").lower().strip(_CURRENCY)
    if text.strip() in _NO_NUMBER:
        return math.nan
    if text in _FLAGS:
        return _FLAGS[text]
    negative = _NEGATIVE.fullmatch(text)
    if negative is not None:
        text = negative[negative.lastindex or 0]
    digits = text.removeprefix("+").removesuffix("%").strip(_CURRENCY)
    if not _UNSIGNED[decimal].fullmatch(digits):
        return None
    number = float(digits.translate(_TO_PYTHON[decimal])) / (100 if text.endswith("%") else 1)
    if math.isinf(number):
        return None
    return -number if negative else number


def by_either_mark(text: str) -> float | None:
    number = as_number(text, "point")
    return as_number(text, "comma") if number is None else number


def decimal_evidence(cells: Iterable[str]) -> tuple[str | None, set[str]]:
    """The mark under which more of `cells` are numbers, and those like 1,234, which suit both."""
    lead, unclear = 0, set()
    for cell in cells:
        if "," not in cell and "." not in cell:
            continue
        by_point, by_comma = as_number(cell, "point"), as_number(cell, "comma")
        if by_point is None or by_comma is None:
            lead += (by_point is not None) - (by_comma is not None)
        elif abs(by_point - by_comma) > 0:
            unclear.add(cell)
    return "point" if lead > 0 else "comma" if lead < 0 else None, unclear


def assumed_mark(unclear: set[str], separator: str) -> str | None:
    """The point, unless one of these cells raises a doubt."""
    # Semicolons come from the countries that write a thousand as 1.000.
    return None if separator == ";" or any("," in cell for cell in unclear) else "point"


def as_spreadsheet_text(text: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = len(text) > 1 and text[0] in "=+-@" and not _SIGNED.fullmatch(text)
    return f"'{text}" if is_formula else text
