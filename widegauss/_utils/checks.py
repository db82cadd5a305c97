"""Checks of plain settings, with errors that name the argument and what would do."""

import difflib
import math
import numbers
import os
from collections.abc import Collection

import torch

# Past these, a setting is a slip of the hand: no machine would finish.
LIMITS = {
    "candidates": 10**6,
    "classes": 10**6,
    "epochs": 10**6,
    "passes": 2**30,
    "draws": 2**30,
    "width": 2**32,
}


def integer(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, but must be a whole number")
    number = int(value)
    if number < least or (most is not None and number > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {number}, but must be {span}")
    return number


def size(name: str, value: object, kind: str, least: int = 1) -> int:
    """A whole number within the limit for its `kind`."""
    if isinstance(value, numbers.Real) and not value <= LIMITS[kind]:
        raise ValueError(f"{name} is {value!r}, but the limit is {LIMITS[kind]:,}")
    return integer(name, value, least)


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


def _host_memory() -> float:
    try:
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return math.inf
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            limit = min(limit, int(file.read()))
    except (OSError, ValueError):
        pass
    return limit


def fits_in_memory(what: str, needed: int, device: torch.device | None = None) -> None:
    """Refuses `needed` bytes at once, where the system might start and then kill the process."""
    if device is not None and device.type == "cuda":
        owner, limit = str(device), float(torch.cuda.get_device_properties(device).total_memory)
    else:
        owner, limit = "this machine", _host_memory()
    if needed > limit:
        raise MemoryError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but {owner} has {limit / 2**30:,.1f} GiB"
        )
