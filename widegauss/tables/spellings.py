"""Texts that are one name in several spellings, such as Yes and yes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

_SHORT_WORDS = ("y", "n", "no", "t", "f", "m", "ok")


def loose_key(text: str) -> str:
    """The same for the spellings that one name gets: Red and red, yes. and yes, 01234 and 1234."""
    key = unicodedata.normalize("NFKC", text).casefold()
    key = " ".join(key.replace("_", " ").strip(" .,;:!'\"").split())
    return (key.lstrip("0") or "0") if key.isdigit() else (key or text)


def surely_one(text: str, other: str) -> bool:
    """Of two texts with one `loose_key`. The letters a and A, or the genes aa and Aa, differ."""
    key = loose_key(text)
    return len(key) > 2 or key in _SHORT_WORDS or text.lstrip("0") == other.lstrip("0")


def respellings(texts: Iterable[str]) -> list[tuple[str, str]]:
    """Each text that looks like an earlier one, after that one."""
    first: dict[str, str] = {}
    pairs = [(first.setdefault(loose_key(text), text), text) for text in texts]
    return [(earlier, text) for earlier, text in pairs if earlier != text]


def merged(counts: Counter[str], place: str, to_keep_apart: str) -> Counter[str]:
    """With each name under its commonest spelling. The other arguments word a refusal."""
    pairs = respellings(text for text, _ in counts.most_common())
    for usual, text in pairs:
        if not surely_one(usual, text):
            raise ValueError(
                f"in {place}, {usual!r} and {text!r} may be one name or two: spell it in one way, "
                f"or to keep them apart, {to_keep_apart}"
            )
    usual_of, found = {text: usual for usual, text in pairs}, Counter[str]()
    for text, count in counts.items():
        found[usual_of.get(text, text)] += count
    return found
