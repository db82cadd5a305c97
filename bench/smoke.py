"""With BENCH_SMOKE=1 in the environment, a benchmark runs on tiny sizes, and times each call once.

That shows that it still works, as the tests do. Its figures then mean nothing.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from widegauss.bench import timing
from widegauss.bench.problems import Problem

T = TypeVar("T")
SMOKE = os.environ.get("BENCH_SMOKE") == "1"


def sized(full: T, tiny: T) -> T:
    return tiny if SMOKE else full


def cases(every: Iterable[T]) -> list[T]:
    """All of them, or the first."""
    return list(every)[: sized(None, 1)]


def shape(width: int, classes: int, activation: str = "relu", **options: Any) -> Problem:
    """A `Problem`. The tiny ones are alike, so that `torch.compile` finds most in its cache."""
    full = Problem(width, classes, activation, **options)
    return sized(full, replace(full, width=64, classes=3, batch=16, inputs=full.inputs and 16))


def interleaved(rivals: Mapping[str, timing.Work], **options: Any) -> dict[str, timing.Timing]:
    once = {"seconds": 0, "rounds": 1, "warmups": 1}
    return timing.interleaved(rivals, **sized(options, options | once))
