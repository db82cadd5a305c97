"""Checks of plain settings, with errors that name the argument and what would do."""

import difflib
import math
import numbers
import os
from collections.abc import Collection


def whole(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, but must be a whole number")
    number = int(value)
    if number < least or (most is not None and number > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {number}, but must be {span}")
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    return float(value)


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = real(name, value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        wanted = "zero or more" if or_zero else "positive"
        raise ValueError(f"{name} is {value!r}, but must be {wanted} and finite")
    return number


def probability(name: str, value: object) -> float:
    if not 0 < (number := real(name, value)) < 1:
        raise ValueError(f"{name} is {value!r}, but must lie strictly between 0 and 1")
    return number


def nearest(value: object, options: Collection[str]) -> str:
    """A sentence that offers the option most like `value`, or nothing."""
    close = difflib.get_close_matches(str(value), list(options), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(
            f"{name} is {value!r}, but must be one of {', '.join(options)}."
            + nearest(value, options)
        )
    return value


def fits_in_memory(what: str, size: int) -> None:
    """Refuses `size` bytes at once, where the system might start and then kill the process."""
    try:
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            limit = min(limit, int(file.read()))
    except (OSError, ValueError):
        pass
    if size > limit:
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, but this machine has {limit / 2**30:,.1f} GiB"
        )
