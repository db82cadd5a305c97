"""Timing rivals fairly, and recording what they ran on."""

import gc
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import widegauss as wg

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


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor()
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    name = fields.get("model name", platform.machine())
    if "cpu family" not in fields:
        return name
    return f"{name} (family {fields['cpu family']}, model {fields['model']})"


def environment(device: torch.device | str = "cpu") -> dict[str, Any]:
    """The hardware and the versions."""
    info = wg.backend_info(device)
    found = {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}",
        "huge_pages_for_torch": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "python": platform.python_version(),
    }
    kept = ("widegauss", "torch", "device", "backend", "instructions", "compiler")
    found |= {key: info[key] for key in kept if key in info}
    if torch.device(device).type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    return found


def write_json(path: Path, results: dict[str, Any], device: torch.device | str = "cpu") -> None:
    """Writes `results` with the environment. A `Timing` becomes an object."""
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"environment": environment(device), **results}
    path.write_text(json.dumps(record, indent=1, default=vars) + "\n")
