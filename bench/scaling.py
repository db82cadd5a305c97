"""Time and memory of `network_moments`, forward and backward, against width and classes.

python -m bench.scaling [--quick] [--device cuda] [--out FILE.json]
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bench import machine, scaling_plots
from bench.problems import Problem, Step, require_equal
from bench.timing import Timing, interleaved, seconds_per_call, write_json

Record = dict[str, Any]
# Past this many seconds for one call of every contender, each is timed once.
LONG_ROUND = 3.0


@dataclass(frozen=True)
class Sweep:
    """`base`, with `axis` set to each of the `sizes`."""

    title: str
    base: Problem
    axis: str
    sizes: Sequence[int]
    quick_sizes: Sequence[int]
    contenders: Sequence[str]


WIDTHS, QUICK_WIDTHS = [2**k for k in range(10, 21, 2)], [2**10, 2**13, 2**16]
SWEEPS = (
    Sweep(
        "16 inputs, 10 classes, batch 256",
        Problem(0, 10, inputs=16),
        "width",
        WIDTHS,
        QUICK_WIDTHS,
        ("fused", "compiled", "eager", "broadcast"),
    ),
    Sweep(
        "784 inputs, scalar std0, 10 classes, batch 256",
        Problem(0, 10, inputs=784, scalar_std=True),
        "width",
        WIDTHS,
        QUICK_WIDTHS,
        ("fused", "compiled", "eager"),
    ),
    Sweep(
        "diagonal Q, 512 inputs, width 2,048, batch 128",
        Problem(2048, 0, inputs=512, batch=128, scalar_std=True, covariance="diagonal"),
        "classes",
        [2, 10, 100, 1000, 10_000],
        [2, 1000],
        ("fused", "compiled", "eager", "full"),
    ),
)


def trained_bytes(problem: Problem) -> int:
    first_layer = problem.inputs * (1 if problem.scalar_std else 2)
    return 4 * problem.width * (first_layer + 2 * problem.classes)


def limits(problem: Problem, rates: dict[str, float]) -> Record:
    """The least time, which is that of the matrix products or of moving the weights, and the least
    memory, which is that of the gradients.
    """
    q = problem.classes
    first_layer = 2 * problem.inputs * (1 if problem.scalar_std else 2)  # x takes no gradient
    entries_of_Q = q if problem.covariance == "diagonal" else q * (q + 1) // 2
    operations = 2 * problem.batch * problem.width * (first_layer + 3 * (2 * q + entries_of_Q))
    moved = 3 * trained_bytes(problem)  # read in each pass, and a gradient written
    seconds = max(operations / rates["matmul_gflops"], moved / rates["bandwidth_gb_per_s"]) / 1e9
    return {"seconds": seconds, "bytes": trained_bytes(problem)}


def reason_to_skip(problem: Problem, last: Record, growth: float, cap: float) -> str | None:
    """Scales up the contender's last measurement."""
    if last["status"] != "ok":
        return last["status"]
    # The weights, and the fused op's gradients that a rival is checked against, are held too.
    needed = (last["peak_bytes"] or 0) * growth + 2 * trained_bytes(problem)
    if needed > 0.9 * machine.free_bytes(problem.device):
        return "out of memory"
    return "over the time cap" if last["time"].median * growth > cap else None


def warm_steps(problem: Problem, names: Sequence[str]) -> dict[str, Step]:
    """Runs each contender once, and checks it against the first. Those that fit are returned."""
    steps, expected = {}, None
    for name in names:
        try:
            if name == "full":  # other results, so there is nothing to check it against
                steps[name] = replace(problem, covariance="full").step("fused")
                steps[name]()
            elif expected is None:
                steps[name] = problem.step(name)
                expected = steps[name]()
            else:
                steps[name] = problem.step(name)
                require_equal(name, steps[name](), expected)
        except torch.OutOfMemoryError:
            steps.pop(name, None)
    return steps


def measure(problem: Problem, names: Sequence[str]) -> dict[str, Record]:
    found: dict[str, Record] = {name: {"status": "out of memory"} for name in names}
    steps, seconds = warm_steps(problem, names), {}
    for name, step in steps.items():

        def timed(name: str = name, step: Step = step) -> None:
            seconds[name] = seconds_per_call(step, 1, problem.device)

        found[name] = {"status": "ok", "peak_bytes": machine.peak_bytes(timed, problem.device)}
    if sum(seconds.values()) > LONG_ROUND:
        times = {name: Timing.of([once]) for name, once in seconds.items()}
    else:
        times = interleaved(steps, seconds=0.6, rounds=3, warmups=1, device=problem.device)
    for name, timing in times.items():
        found[name]["time"] = timing
    return found


def run(sweep: Sweep, options: argparse.Namespace, rates: dict[str, float]) -> Iterator[Record]:
    last: dict[str, Record] = {}
    last_size = 1
    for size in sweep.quick_sizes if options.quick else sweep.sizes:
        problem = replace(sweep.base, device=options.device, **{sweep.axis: size})
        skipped = {}
        for name, record in last.items():
            growth = (size / last_size) ** (2 if name == "full" else 1)
            if reason := reason_to_skip(problem, record, growth, options.cap):
                skipped[name] = {"status": reason}
        found = measure(problem, [name for name in sweep.contenders if name not in skipped])
        last, last_size = found | skipped, size
        shown = [
            f"{name} {1e3 * r['time'].median:.4g} ms" if "time" in r else f"{name} {r['status']}"
            for name, r in last.items()
        ]
        print(f"{problem}: {'; '.join(shown)}", flush=True)
        place = {"sweep": sweep.title, "axis": sweep.axis, "size": size}
        yield place | {"limits": limits(problem, rates), "contenders": last}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer and smaller sizes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/scaling.json"))
    parser.add_argument("--plots", type=Path, help="a folder; by default, the one --out is in")
    parser.add_argument("--cap", type=float, default=20, help="leave out calls of more seconds")
    options, start = parser.parse_args(), time.perf_counter()
    rates = machine.rates(options.device)
    print(", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))
    cases: list[Record] = []
    for sweep in SWEEPS:
        for case in run(sweep, options, rates):  # saved as it goes, so a cut run keeps its cases
            cases.append(case)
            settings = {"cap_seconds": options.cap, "seconds": round(time.perf_counter() - start)}
            write_json(options.out, {**settings, "rates": rates, "cases": cases}, options.device)
    prefix = (options.plots or options.out.parent) / options.out.stem
    plots = scaling_plots.draw(json.loads(options.out.read_text()), prefix)
    print("wrote", options.out, *plots)


if __name__ == "__main__":
    main()
