"""One spelling for each name that people type."""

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
