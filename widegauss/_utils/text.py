"""One spelling for each name that people type."""

import decimal
import math
import re
import unicodedata

_WHOLE_WITH_MARK = re.compile(r"-?\d+[.,]0{1,2}|-?\d\.\d+[eE][+-]\d+")


def as_text(cell: object) -> str:
    """One spelling for each text, whatever its spacing. 1.0 is 1, and TRUE is true."""
    text = " ".join(unicodedata.normalize("NFC", str(cell)).replace("\0", "").split())
    if _WHOLE_WITH_MARK.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text.lower() if text.lower() in ("true", "false") else text


def name_key(name: object) -> str:
    """Columns are matched by name, in any letter case."""
    return as_text(name).casefold()


def percent(share: float, *, up: bool = True) -> str:
    return f"{(math.ceil if up else math.floor)(round(share * 1e4, 9)) / 100:g}%"


def rounded_up(value: float) -> str:
    return f"{math.ceil(value * 1e5) / 1e5:.5f}"


def significant(value: float) -> str:
    """Rounded up to four digits."""
    return f"{float(decimal.Context(4, decimal.ROUND_CEILING).create_decimal(repr(value))):g}"
