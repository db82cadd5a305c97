"""Time and memory of `network_moments`, forward and backward, against width.

python -m bench.scaling [--quick] [--device cuda] [--out FILE.json]
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bench import machine, scaling_plots
from bench.problems import BATCH, Problem, Step, require_equal
from bench.timing import interleaved, write_json

CONTENDERS = ("fused", "compiled", "eager", "broadcast")
Record = dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    widths: tuple[int, ...]
    shapes: tuple[tuple[int, int], ...]  # inputs and classes
    cap: float  # a call expected to take more seconds than this is left out


FULL = Sweep(
    tuple(2**k for k in range(10, 21, 2)), tuple(itertools.product((16, 784), (2, 10, 100))), 4.0
)
QUICK = Sweep((2**10, 2**13, 2**16), ((16, 2), (784, 10)), 1.5)


def floors(problem: Problem, rates: dict[str, float]) -> Record:
    """The least time for the matrix products alone, and for moving the weights alone."""
    p, q = problem.inputs or 0, problem.classes
    products = 2 * problem.batch * problem.width * (4 * p + 3 * (2 * q + q * (q + 1) // 2))
    moved = 3 * weight_bytes(problem)  # read in each pass, and a gradient written
    return {
        "matmul_seconds": products / rates["matmul_gflops"] / 1e9,
        "bandwidth_seconds": moved / rates["bandwidth_gb_per_s"] / 1e9,
    }


def weight_bytes(problem: Problem) -> int:
    return 8 * problem.width * ((problem.inputs or 0) + problem.classes)


def reason_to_skip(problem: Problem, last: Record | None, cap: float) -> str | None:
    """Scales up the contender's last measurement."""
    if last is None:
        return None
    growth = problem.width / last["width"]
    # The weights, and the fused op's gradients that a rival is checked against, are held too.
    needed = (last["peak_bytes"] or 0) * growth + 2 * weight_bytes(problem)
    if needed > 0.9 * machine.free_bytes(problem.device):
        return "out of memory"
    return "over the time cap" if last["time"].median * growth > cap else None


def measure(problem: Problem, names: list[str], cap: float) -> dict[str, Record]:
    found: dict[str, Record] = {}
    steps: dict[str, Step] = {}
    if not names:
        return found
    expected = problem.step("fused")()
    for name in names:
        try:
            step = problem.step(name)
            if name != "fused":
                require_equal(name, step(), expected)
            found[name] = {"status": "ok", "peak_bytes": machine.peak_bytes(step, problem.device)}
            steps[name] = step
        except torch.OutOfMemoryError:
            found[name] = {"status": "out of memory"}
    del expected
    times = interleaved(steps, seconds=0.6, rounds=3, warmups=1, device=problem.device)
    return {
        name: record | ({"time": times[name]} if name in times else {})
        for name, record in found.items()
    }


def run(sweep: Sweep, device: str, rates: dict[str, float]) -> Iterator[Record]:
    for inputs, classes in sweep.shapes:
        last: dict[str, Record] = {}
        for width in sweep.widths:
            problem = Problem(width, classes, inputs=inputs, device=device)
            reasons = {
                name: reason_to_skip(problem, last.get(name), sweep.cap) for name in CONTENDERS
            }
            found = measure(problem, [name for name in CONTENDERS if not reasons[name]], sweep.cap)
            last |= {name: r | {"width": width} for name, r in found.items() if r["status"] == "ok"}
            results = {name: found.get(name, {"status": reasons[name]}) for name in CONTENDERS}
            shown = [
                f"{name} {r['time'].median * 1e3:.3g} ms"
                if "time" in r
                else f"{name} {r['status']}"
                for name, r in results.items()
            ]
            print(f"{problem}: {'; '.join(shown)}", flush=True)
            shape = {"inputs": inputs, "classes": classes, "width": width}
            yield shape | {"floors": floors(problem, rates), "contenders": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="two shapes and three widths")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/scaling.json"))
    parser.add_argument("--plots", type=Path, help="a folder; by default, the one --out is in")
    parser.add_argument("--cap", type=float, help="leave out calls of more seconds than this")
    options = parser.parse_args()
    sweep, rates = QUICK if options.quick else FULL, machine.rates(options.device)
    sweep = replace(sweep, cap=options.cap or sweep.cap)
    print(", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))
    cases: list[Record] = []
    for case in run(
        sweep, options.device, rates
    ):  # written as it goes, so a cut run keeps its cases
        cases.append(case)
        results = {"batch": BATCH, "cap_seconds": sweep.cap, "rates": rates, "cases": cases}
        write_json(options.out, results, options.device)
    prefix = (options.plots or options.out.parent) / options.out.stem
    plots = scaling_plots.draw(json.loads(options.out.read_text()), prefix)
    print("wrote", options.out, *plots)


if __name__ == "__main__":
    main()
