"""Measures the ops against their speed and memory targets, on the CPU.

python -m bench.targets [GROUP ...] [--out FILE.json]
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import widegauss as wg
from bench import machine, rivals
from bench.problems import BATCH, Problem, require_equal
from bench.timing import Timing, Work, interleaved, write_json

ACTIVATIONS = ("relu", "sin")


@dataclass(frozen=True)
class Row:
    work: str
    measure: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        goal = f"≥ {self.at_least:.3g}" if self.at_most is None else f"≤ {self.at_most:.3g}"
        verdict = "met" if self.met else "missed"
        return f"| {self.work} | {self.measure} | {goal} | {self.value:.3g} | {verdict} |"


def race(problem: Problem, *names: str) -> dict[str, Timing]:
    steps = {name: problem.step(name) for name in ("fused", *names)}
    expected = steps["fused"]()
    for name in names:
        require_equal(name, steps[name](), expected)
    del expected
    return interleaved(steps, rounds=3, warmups=1)


def faster(problem: Problem, **goals: float) -> Iterator[Row]:
    times = race(problem, *goals)
    for name, goal in goals.items():
        ratio = times[name].median / times["fused"].median
        yield Row(str(problem), f"speed over {name}", ratio, at_least=goal, details=times)


def outputs_at(width: int, **goals: float) -> Iterator[Row]:
    for classes, activation in itertools.product((2, 10), ACTIVATIONS):
        yield from faster(Problem(width, classes, activation), **goals)


def twice_compiled() -> Iterator[Row]:
    for classes in (2, 10):
        yield from faster(Problem(16_384, classes), compiled=2)


def many_classes() -> Iterator[Row]:
    for activation in ACTIVATIONS:
        yield from faster(Problem(16_384, 100, activation), compiled=1.3)


def few_inputs() -> Iterator[Row]:
    for activation in ACTIVATIONS:
        yield from faster(Problem(131_072, 2, activation, inputs=16), compiled=6)


def bare_products(problem: Problem) -> Work:
    """The first layer's products, into memory that is already there."""
    x, *weights = (t.detach() for t in problem.tensors[: 2 if problem.scalar_std else 3])
    hidden, gradient = x @ weights[0].T, torch.zeros_like(weights[0])

    def run() -> None:
        for weight in weights:
            torch.mm(x, weight.T, out=hidden)
            torch.mm(hidden.T, x, out=gradient)

    return run


def many_inputs() -> Iterator[Row]:
    for scalar_std, activation in itertools.product((False, True), ACTIVATIONS):
        problem = Problem(16_384, 10, activation, inputs=784, scalar_std=scalar_std)
        require_equal("eager", problem.step("eager")(), problem.step("fused")())
        times = interleaved({"fused": problem.step("fused"), "products": bare_products(problem)})
        ratio = times["fused"].median / times["products"].median
        yield Row(str(problem), "time over bare products", ratio, at_most=1.25, details=times)


def probability() -> Iterator[Row]:
    """On a new network's outputs, labelled by its mean: many classes are then in the running."""
    with torch.no_grad():
        M, Q = wg.network_moments(*Problem(1200, 10, inputs=16).tensors)
    target = M.argmax(1)
    exact = wg.error_probability(M.double(), Q.double(), target, points=2**14, seed=0)
    estimators = {"fused": wg.error_probability, "sampled": rivals.sampled_error}
    errors = {
        name: torch.stack([f(M, Q, target) - exact for _ in range(20)])
        .square()
        .mean()
        .sqrt()
        .item()
        for name, f in estimators.items()
    }
    if errors["sampled"] > 0.5 / 10_000**0.5:
        raise AssertionError(f"the estimators differ by {errors['sampled']:.1e}, beyond sampling")
    M.requires_grad_(), Q.requires_grad_()

    def step(estimator: Callable[..., Tensor]) -> Work:
        return lambda: torch.autograd.grad(estimator(M, Q, target).mean(), [M, Q])

    torch.compiler.reset()
    for rows in (BATCH, 16):
        estimators[f"eager by {rows}"] = eager = functools.partial(rivals.sampled_error, rows=rows)
        estimators[f"compiled by {rows}"] = torch.compile(eager, dynamic=False)
    del estimators["sampled"]
    times = interleaved({name: step(f) for name, f in estimators.items()}, seconds=5)
    ratio = min(t.median for name, t in times.items() if name != "fused") / times["fused"].median
    work = "`error_probability`, 10 classes"
    yield Row(work, "speed over 10,000 draws", ratio, at_least=50, details=times)
    ratio = errors["fused"] / errors["sampled"]
    yield Row(work, "RMS error over that of 10,000 draws", ratio, at_most=1, details=errors)


def memory() -> Iterator[Row]:
    for activation in ACTIVATIONS:
        problem = Problem(2**20, 10, activation, inputs=16, batch=1024)
        replace(problem, width=64).step(
            "fused"
        )()  # loads the kernels, which are not the op's memory
        peak = machine.peak_bytes(problem.step("fused"), "cpu")
        if peak is not None:
            gradients = sum(t.nbytes for t in problem.tensors if t.requires_grad)
            details = {"peak_bytes": peak, "gradient_bytes": gradients}
            extra = (peak - gradients) / 1e6
            yield Row(str(problem), "MB above inputs and gradients", extra, None, 256, details)


def growth() -> Iterator[Row]:
    for inputs, activation in itertools.product((None, 16), ACTIVATIONS):
        base = Problem(16_384, 10, activation, inputs)
        larger = {
            "width": replace(base, width=10 * base.width),
            "batch": replace(base, batch=10 * base.batch),
        }
        steps = {name: problem.step("fused") for name, problem in {"base": base, **larger}.items()}
        times = interleaved(steps)
        for name in larger:
            ratio = times[name].median / times["base"].median
            yield Row(str(base), f"time at ten times the {name}", ratio, at_most=11, details=times)


def on_threads(threads: int, work: Work) -> Work:
    def run() -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        work()
        torch.set_num_threads(before)

    return run


def threads() -> Iterator[Row]:
    for inputs, (batch, width) in itertools.product((None, 16), [(BATCH, 16_384), (1, 131_072)]):
        problem = Problem(width, 10, inputs=inputs, batch=batch)
        layer = Problem(16_384, 10, inputs=784, batch=batch, scalar_std=True)
        works = {"fused": problem.step("fused"), "products": bare_products(layer)}
        times = interleaved(
            {f"{name} on {n}": on_threads(n, w) for name, w in works.items() for n in (1, 2)},
            seconds=3,
        )
        ours, theirs = (
            times[f"{name} on 1"].median / times[f"{name} on 2"].median for name in works
        )
        yield Row(str(problem), "speed on two threads over one", ours, theirs, details=times)


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    "twice-compiled": twice_compiled,
    "width-1200": lambda: outputs_at(1200, compiled=2),
    "width-16384": lambda: outputs_at(16_384, compiled=3, eager=6),
    "width-131072": lambda: outputs_at(131_072, compiled=3, eager=6),
    "many-classes": many_classes,
    "few-inputs": few_inputs,
    "many-inputs": many_inputs,
    "probability": probability,
    "memory": memory,
    "growth": growth,
    "threads": threads,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--out", type=Path, default=Path("runs/targets.json"))
    options = parser.parse_args()
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(GROUPS)}")
    print("| work | measure | target | measured | |\n|---|---|---|---|---|")
    rows = []
    for group in options.groups or GROUPS:
        for row in GROUPS[group]():
            print(row, flush=True)
            rows.append({"group": group, **vars(row), "met": row.met})
            write_json(options.out, {"rows": rows})


if __name__ == "__main__":
    main()
