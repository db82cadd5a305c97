"""Numbers with a unit, such as 96.7 kg or USD 5, and other texts that look like quantities."""

import re
import unicodedata

_QUANTITY = re.compile(r"(\D*?) ?([-+−]?[.,]?\d(?:[\d.,'’ ]*\d)?) ?(\D*|[^\W\d]+[23])")
_CURRENCIES = ("usd", "eur", "gbp", "jpy", "chf", "cad", "aud", "cny", "inr", "kr", "kr.", "rs")
_TEXT_MARKS = ("'", '="')  # with which a spreadsheet keeps digits as text
_MULTIPLIERS = ("k", "m", "b", "M", "mn", "bn", "million", "billion")
# 12 kg, <5, SEK 5, 12:30 and 31-12-20, but not an identifier such as P001, INV-7 or 4f9c01.
_LIKE_A_QUANTITY = re.compile(
    r"([^\W\d]{0,3}[^\w#-]{1,3}-?|[A-Z]{3}(?!0)|-)?\d[\d.,' ]*([^\d\s@]{1,12}|[^\d@]{0,6})$"
    r"|(\d{4}|\d\d?)[-/.:]\d\d?([-/.:]\d{1,4})?([ T].*)?$"
    r"|\d\d?[ -][A-Za-z]{3,9}[ ,-]+\d+\b"
)


def _one_spelling(unit: str) -> str:
    """KG is kg and years is year, but mW is not MW."""
    unit = unicodedata.normalize("NFKC", unit)
    if len(unit) <= 3 and unit[:1] in ("m", "M"):
        return unit[:1] + unit[1:].casefold()
    return unit.casefold().removesuffix("s") if len(unit) > 3 else unit.casefold()


def split_unit(text: str) -> tuple[str, str] | None:
    """The number and the unit, with # for the number's place: "96.7 kg" gives "96.7" and "#kg"."""
    if (found := _QUANTITY.fullmatch(text)) is None:
        return None
    before, number, after = found[1].casefold(), found[2], _one_spelling(found[3])
    is_money = before in _CURRENCIES or any(unicodedata.category(c) == "Sc" for c in before)
    if before and not (is_money or before in _TEXT_MARKS):  # such as Type 2
        return None
    longest = 6 if " " in after else 12  # sq ft and kilometres, but not High Street
    if not (before or after) or "@" in after or len(after) > longest:
        return None
    return number, f"{before}#{after}"


def without_unit(text: str, unit: str) -> str | None:
    """The text less that unit. None for a bare number where the unit, such as k, multiplies."""
    number, own = split_unit(text) or (text, None)
    if own == unit:
        return number
    if unit.partition("#")[2] in _MULTIPLIERS and any(digit in text for digit in "123456789"):
        return None
    return text


def looks_like_a_quantity(text: str) -> bool:
    return _LIKE_A_QUANTITY.match(text) is not None
