"""Timing rivals fairly."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Work = Callable[[], object]
# A turn repeats a call for this long, so that the first call's cold cache does not set the time.
TURN_SECONDS = 0.03


@dataclass(frozen=True)
class Timing:
    """Seconds per call: the median and quartiles over `rounds` turns."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0], 1)
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high, len(samples))


def seconds_per_call(work: Work, calls: int = 1, device: torch.device | str = "cpu") -> float:
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if on_gpu:
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def interleaved(
    rivals: Mapping[str, Work],
    *,
    seconds: float = 2.0,
    rounds: int = 5,
    warmups: int = 2,
    device: torch.device | str = "cpu",
) -> dict[str, Timing]:
    """Warms each rival, then gives them turns, so that a busy spell slows them all alike.

    It stops once `rounds` rounds are done and `seconds` have passed.
    """
    calls = {}
    for name, work in rivals.items():
        once = min(seconds_per_call(work, 1, device) for _ in range(warmups))
        calls[name] = max(1, round(TURN_SECONDS / once))
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect()
    done, deadline = 0, time.perf_counter() + seconds
    while done < rounds or time.perf_counter() < deadline:
        for name, work in rivals.items():
            samples[name].append(seconds_per_call(work, calls[name], device))
        done += 1
    return {name: Timing.of(times) for name, times in samples.items()}
