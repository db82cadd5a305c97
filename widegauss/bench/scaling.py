"""Time and memory of `network_moments`, forward and backward, as one size grows."""

import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from widegauss._utils.precision import widened
from widegauss._utils.progress import progress_bar
from widegauss.bench import estimates, machine
from widegauss.bench.problems import Problem, Step, require_equal
from widegauss.bench.timing import Timing, interleaved, seconds_per_call

Record = dict[str, Any]
LONG_ROUND = 6.0  # seconds for one call of every contender, past which each is timed once
_MEASURABLE_BYTES = 2**26  # a smaller peak says little about a larger shape's


@dataclass(frozen=True)
class Sweep:
    """`base`, with `axis` set to each of the `sizes`, in rising order.

    `others` are more contenders: "broadcast", or "full", which is the fused op with all of Q.
    """

    base: Problem
    axis: str
    sizes: Sequence[int]
    others: Sequence[str] = ()

    @property
    def contenders(self) -> list[str]:
        base = self.base
        has_tf32 = base.device.startswith("cuda") and base.dtype == torch.float32
        tf32 = ["tf32"] if has_tf32 and not base.autocast else []
        return ["fused", "compiled", *tf32, "eager", *self.others]

    @property
    def title(self) -> str:
        base = self.base
        parts = {
            "inputs": f"{base.inputs:,} inputs",
            "width": f"width {base.width:,}",
            "classes": f"{base.classes:,} classes",
            "batch": f"batch {base.batch:,}",
        }
        shape = ", ".join(text for axis, text in parts.items() if axis != self.axis)
        dtype, std = str(base.dtype).removeprefix("torch."), "scalar" if base.scalar_std else "full"
        dtype += " under autocast" * base.autocast
        return f"{shape}\n{base.activation}, {dtype}, {std} std0, {base.covariance} Q"


def _problem_of(problem: Problem, name: str) -> tuple[Problem, str]:
    return (replace(problem, covariance="full"), "fused") if name == "full" else (problem, name)


def _warm_steps(problem: Problem, names: Sequence[str]) -> tuple[dict[str, Step], dict[str, str]]:
    """Runs each contender once, and checks it. Returns those that ran, and why others did not."""
    steps, reasons, expected = {}, {}, None
    for name in names:
        own, contender = _problem_of(problem, name)
        try:
            step = own.step(contender)
            if name == "fused":
                expected = step()
            elif contender != "fused" and expected is not None:
                require_equal("it", step(), expected, own.tolerance(contender))
            else:
                step()
            steps[name] = step
        except Exception as error:  # a compiler's may be of any type
            reasons[name] = f"it cannot run: {(str(error).strip() or repr(error)).splitlines()[0]}"
    return steps, reasons


def measure(problem: Problem, names: Sequence[str]) -> dict[str, Record]:
    """Each contender's status, and if that is "ok", its time and its peak memory."""
    steps, reasons = _warm_steps(problem, names)
    found: dict[str, Record] = {name: {"status": reason} for name, reason in reasons.items()}
    seconds = {}
    for name, step in steps.items():

        def timed(name: str = name, step: Step = step) -> None:
            seconds[name] = seconds_per_call(step, 1, problem.device)

        found[name] = {"status": "ok", "peak_bytes": machine.peak_bytes(timed, problem.device)}
    if steps and sum(seconds.values()) <= LONG_ROUND:
        times = interleaved(steps, seconds=1.5, rounds=3, warmups=1, device=problem.device)
    else:
        times = {name: Timing.of([once]) for name, once in seconds.items()}
    for name, timing in times.items():
        found[name]["time"] = timing
    return found


class _Forecast:
    """Whether a contender can take a shape, from estimates scaled by its last measurement."""

    def __init__(self, name: str, rates: Record, cap: float) -> None:
        self.name, self.rates, self.cap = name, rates, cap
        self.time_factor = self.memory_factor = 1.0

    def _estimates(self, problem: Problem) -> tuple[float, int]:
        own, contender = _problem_of(problem, self.name)
        return estimates.limits(own, self.rates)["seconds"], estimates.working_bytes(own, contender)

    def reason_to_skip(self, problem: Problem) -> str | None:
        seconds, working = self._estimates(problem)
        needed = estimates.held_bytes(problem) + self.memory_factor * working
        if needed > 0.9 * (free := machine.free_bytes(problem.device)):
            return f"it needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} is free"
        if (seconds := self.time_factor * seconds) > self.cap:
            return f"a call would take {seconds:,.1f} s or so, over the cap of {self.cap:g} s"
        return None

    def learn(self, problem: Problem, found: Record) -> None:
        seconds, working = self._estimates(problem)
        if found["status"] == "ok" and found["time"].median > 0.005:  # more than a call's overhead
            self.time_factor = found["time"].median / seconds
        if (found.get("peak_bytes") or 0) > _MEASURABLE_BYTES:
            self.memory_factor = found["peak_bytes"] / working


def _cases(sweep: Sweep, rates: Record, cap: float, deadline: float) -> Iterator[Record]:
    forecasts = {name: _Forecast(name, rates, cap) for name in sweep.contenders}
    for size in sweep.sizes:
        changes: Record = {sweep.axis: size}
        problem = replace(sweep.base, **changes)
        late = "the time of a quick run is spent" if time.perf_counter() > deadline else None
        reasons = {name: late or one.reason_to_skip(problem) for name, one in forecasts.items()}
        found = measure(problem, [name for name, reason in reasons.items() if not reason])
        for name, record in found.items():
            forecasts[name].learn(problem, record)
        yield {
            "sweep": sweep.title,
            "axis": sweep.axis,
            "size": size,
            "limits": estimates.limits(problem, rates),
            "contenders": {name: found.get(name, {"status": why}) for name, why in reasons.items()},
        }


def run(sweeps: Sequence[Sweep], out: Path, *, cap: float, seconds: float = math.inf) -> Record:
    """Measures the sweeps, which share a device and a dtype.

    Args:
        sweeps: the shapes.
        out: a JSON file, which is replaced only at the end. Until then, each shape is saved beside
            it, in NAME.partial.json.
        cap: a contender is skipped where one call would take more seconds.
        seconds: no shape is started after this long.

    Returns:
        What `out` holds.
    """
    start, first = time.perf_counter(), sweeps[0].base
    results: Record = {"cap_seconds": cap, "cases": []}
    partial = out.with_suffix(".partial.json")
    machine.write_json(partial, results, first.device)  # a bad path shows before the wait
    results["rates"] = rates = machine.rates(first.device, widened(first.dtype))
    cases = itertools.chain(*(_cases(sweep, rates, cap, start + seconds) for sweep in sweeps))
    with progress_bar("shapes", sum(len(sweep.sizes) for sweep in sweeps), True) as report:
        for done, case in enumerate(cases, 1):
            results["cases"].append(case)
            results["seconds"] = round(time.perf_counter() - start)
            machine.write_json(partial, results, first.device)
            report(done, f"{case['axis']} {case['size']:,}")
    saved: Record = json.loads(partial.replace(out).read_text())
    return saved
