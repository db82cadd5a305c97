"""Measures the ops against their speed and memory targets, on the CPU.

python -m bench.targets [GROUP ...] [--out FILE.json]
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import widegauss as wg
from bench import rivals, rows
from bench.rows import Row
from bench.smoke import cases, interleaved, shape, sized
from widegauss._utils.precision import has_bfloat16
from widegauss.bench import machine
from widegauss.bench import rivals as network_rivals
from widegauss.bench.problems import BATCH, Problem, both_ways, require_equal
from widegauss.bench.timing import Timing, Work
from widegauss.ops import products
from widegauss.training.step import chosen_covariance

ACTIVATIONS = cases(("relu", "sin"))


def race(problem: Problem, *names: str) -> dict[str, Timing]:
    steps = {name: problem.step(name) for name in ("fused", *names)}
    expected = steps["fused"]()
    for name in names:
        require_equal(name, steps[name](), expected, problem.tolerance(name))
    del expected
    return interleaved(steps, rounds=3, warmups=1)


def faster(problem: Problem, **goals: float) -> Iterator[Row]:
    times = race(problem, *goals)
    for name, goal in goals.items():
        ratio = times[name].median / times["fused"].median
        yield Row(str(problem), f"speed over {name}", ratio, at_least=goal, details=times)


def outputs_at(width: int, compiled: tuple[float, float], **goals: float) -> Iterator[Row]:
    """`compiled` holds the goals for two classes and for ten."""
    for classes, goal in cases(zip((2, 10), compiled, strict=True)):
        for activation in ACTIVATIONS:
            yield from faster(shape(width, classes, activation), compiled=goal, **goals)


def small_call(
    op: str, rival: Callable[..., Any], tensors: list[Tensor], **options: Any
) -> dict[str, Timing]:
    """The times of the op and of its rival in eager torch."""
    fused, eager = (functools.partial(f, **options) for f in (getattr(wg, op), rival))
    results = fused(*tensors)
    results = [results] if isinstance(results, Tensor) else results
    incoming = [torch.randn_like(result) for result in results]
    steps = {
        "fused": both_ways(fused, tensors, incoming),
        "eager": both_ways(eager, tensors, incoming),
    }
    require_equal("eager", steps["eager"](), steps["fused"]())
    return interleaved(steps, seconds=1)


def small() -> Iterator[Row]:
    """At batch 32 and width 50, where the cost of a call outweighs its arithmetic."""
    two, ten = (Problem(50, classes, batch=32).tensors for classes in (2, 10))
    network = Problem(50, 10, inputs=13, batch=32).tensors
    prior = [ten[2].detach().flip(0), torch.tensor(0.1)]

    def outputs(layer: list[Tensor], covariance: str = "full") -> list[Tensor]:
        M, Q = (
            t.detach().requires_grad_() for t in wg.output_moments(*layer, covariance=covariance)
        )
        return [M, Q, torch.arange(len(M)) % M.shape[1]]

    relu = {"activation": "relu"}
    twin = wg.reference.error_probability  # on the same points: there is no shorter form
    for op, note, rival, tensors, options in (
        ("activation_moments", "", network_rivals.activation_moments, ten[:2], relu),
        ("output_moments", ", 2 classes", network_rivals.output_moments, two, relu),
        ("output_moments", ", 10 classes", network_rivals.output_moments, ten, relu),
        ("network_moments", ", 13 inputs", network_rivals.network_moments, network, relu),
        ("linear_moments", "", rivals.linear_moments, ten, {}),
        ("gaussian_kl", "", rivals.gaussian_kl, ten[2:] + prior, {}),
        ("error_probability", ", 2 classes", rivals.binary_error, outputs(two), {}),
        ("error_probability", ", 10 classes", twin, outputs(ten), {"seed": 0}),
        ("error_probability", ", 10 classes, diagonal", twin, outputs(ten, "diagonal"), {}),
    ):
        times = small_call(op, rival, tensors, **options)
        ratio = times["eager"].median / times["fused"].median
        work = f"`{op}`{note}, batch 32, width 50"
        yield Row(work, "speed over eager", ratio, at_least=1.3, details=times)


def activations() -> Iterator[Row]:
    """The kernels with the longest formulas, through torch's modules."""
    modules = [nn.SiLU(), nn.GELU("tanh"), nn.ELU(), nn.CELU(0.5), nn.SELU(), nn.ReLU6()]
    modules.append(nn.Hardtanh(-0.3, 2.0))
    for dtype in (torch.float32, torch.float64):
        mean, log_var, *incoming = torch.randn(4, BATCH, sized(4096, 16), dtype=dtype)
        inputs = [mean.clone().requires_grad_(), (2 * log_var).exp().requires_grad_()]
        ops = {str(m): functools.partial(wg.activation_moments, activation=m) for m in modules}
        times = interleaved({name: both_ways(op, inputs, incoming) for name, op in ops.items()})
        silu = times.pop("SiLU()").median
        for name, time in times.items():
            work = f"`activation_moments`, {name}, {dtype}"
            yield Row(work, "time over silu's", time.median / silu, at_most=2)


def few_inputs() -> Iterator[Row]:
    for activation in ACTIVATIONS:
        yield from faster(shape(131_072, 2, activation, inputs=16), compiled=6)


def bare_products(problem: Problem) -> Work:
    """The first layer's products, into memory that is already there."""
    x, *weights = (t.detach() for t in problem.tensors[: 2 if problem.scalar_std else 3])
    hidden, gradient = x @ weights[0].T, torch.zeros_like(weights[0])

    def run() -> None:
        for weight in weights:
            torch.mm(x, weight.T, out=hidden)
            torch.mm(hidden.T, x, out=gradient)

    return run


def all_products(problem: Problem) -> Work:
    """Those of the first layer, and the nine of a diagonal Q."""
    first, weight = bare_products(problem), problem.tensors[-2].detach().clone()
    hidden = torch.randn(problem.batch, problem.width)
    outputs, grad_hidden, grad_weight = hidden @ weight.T, hidden.clone(), weight.clone()

    def run() -> None:
        first()
        for _ in range(3):
            torch.mm(hidden, weight.T, out=outputs)
            torch.mm(outputs, weight, out=grad_hidden)
            torch.mm(outputs.T, hidden, out=grad_weight)

    return run


def many_inputs() -> Iterator[Row]:
    for scalar_std, activation in itertools.product((False, True), ACTIVATIONS):
        problem = shape(16_384, 10, activation, inputs=784, scalar_std=scalar_std)
        require_equal("eager", problem.step("eager")(), problem.step("fused")())
        times = interleaved({"fused": problem.step("fused"), "products": bare_products(problem)})
        ratio = times["fused"].median / times["products"].median
        goal = 1.25 if scalar_std else 1.15
        yield Row(str(problem), "time over bare products", ratio, at_most=goal, details=times)


def on_torch_mm(work: Work) -> Work:
    def run() -> None:
        with mock.patch.object(products, "_takes_own_kernel", lambda *_, **__: False):
            work()

    return run


def products_dominate() -> Iterator[Row]:
    """Where every contender's time goes to matrix products. Ours are also sent to `torch.mm`."""
    wide = shape(65_536, 10, inputs=784, scalar_std=True)
    goals = {wide: 2 if wg.backend_info()["instructions"] == "avx512" else 1.3}
    for classes in (10, 1000, 10_000):
        goals[shape(2048, classes, inputs=512, scalar_std=True, covariance="diagonal")] = 1.2
    for problem, goal in list(goals.items())[sized(0, -1) :]:
        steps = {name: problem.step(name) for name in ("fused", "compiled")}
        require_equal("compiled", steps["compiled"](), steps["fused"]())
        peaks = {name: machine.peak_bytes(step, "cpu") for name, step in steps.items()}
        works = {**steps, "on torch.mm": on_torch_mm(steps["fused"])}
        bare = all_products if problem.covariance == "diagonal" else bare_products
        times = interleaved(works | {"products": bare(problem)}, seconds=15)
        over = {name: time.median / times["fused"].median for name, time in times.items()}
        yield Row(str(problem), "speed over compiled", over["compiled"], goal, details=times)
        yield Row(str(problem), "speed over itself on `torch.mm`", over["on torch.mm"])
        yield Row(str(problem), "bare products' share of its time", over["products"])
        if peaks["fused"] and peaks["compiled"]:
            ratio = peaks["fused"] / peaks["compiled"]
            yield Row(str(problem), "memory over compiled's", ratio, at_most=1, details=peaks)


def under_autocast() -> Iterator[Row]:
    """Without bfloat16 instructions, the rival's products would be emulated."""
    if has_bfloat16(torch.device("cpu")):
        for width in cases((4096, 16_384, 65_536)):
            yield from faster(shape(width, 10, inputs=784, autocast=True), compiled=1.4)


def small_networks() -> Iterator[Row]:
    """Shapes of `widegauss bench` at which the cost of a call counts."""
    shapes = [(64, 1, 2), (64, 1, 10), (64, 16, 10), (64, 256, 10), (1024, 1, 10)]
    shapes += [(1024, 16, 100), (64, 1, 1000), (64, 16, 1000)]
    for width, batch, classes in cases(shapes):
        form = chosen_covariance("auto", classes)
        problem = Problem(width, classes, inputs=784, batch=batch, covariance=form)
        for scalar_std in cases((True, False)):
            yield from faster(replace(problem, scalar_std=scalar_std), compiled=1)


def probability() -> Iterator[Row]:
    """On a new network's outputs, labelled by its mean: many classes are then in the running."""
    with torch.no_grad():
        M, Q = wg.network_moments(*shape(1200, 10, inputs=16).tensors)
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
    for size in cases((BATCH, 16)):
        estimators[f"eager by {size}"] = eager = functools.partial(rivals.sampled_error, rows=size)
        estimators[f"compiled by {size}"] = torch.compile(eager, dynamic=False)
    del estimators["sampled"]
    times = interleaved({name: step(f) for name, f in estimators.items()}, seconds=5)
    ratio = min(t.median for name, t in times.items() if name != "fused") / times["fused"].median
    work = "`error_probability`, 10 classes"
    yield Row(work, "speed over 10,000 draws", ratio, at_least=50, details=times)
    ratio = errors["fused"] / errors["sampled"]
    yield Row(work, "RMS error over that of 10,000 draws", ratio, at_most=1, details=errors)


def memory() -> Iterator[Row]:
    for problem, goal in (
        (shape(2**20, 10, inputs=16, batch=1024), 256),
        (shape(2**18, 10, inputs=784, batch=1024), 512),
    ):
        replace(problem, width=64).step("fused")()  # the kernels' code is not the op's memory
        peak = machine.peak_bytes(problem.step("fused"), "cpu")
        if peak is not None:
            gradients = sum(t.nbytes for t in problem.tensors if t.requires_grad)
            details = {"peak_bytes": peak, "gradient_bytes": gradients}
            extra = (peak - gradients) / 1e6
            yield Row(str(problem), "MB above inputs and gradients", extra, None, goal, details)


def growth() -> Iterator[Row]:
    for inputs in (None, 16):
        base = shape(16_384, 10, inputs=inputs)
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
        problem = shape(width, 10, inputs=inputs, batch=batch)
        layer = shape(16_384, 10, inputs=784, batch=batch, scalar_std=True)
        works = {"fused": problem.step("fused"), "products": bare_products(layer)}
        times = interleaved(
            {f"{name} on {n}": on_threads(n, w) for name, w in works.items() for n in (1, 2)},
        )
        ours, theirs = (
            times[f"{name} on 1"].median / times[f"{name} on 2"].median for name in works
        )
        yield Row(str(problem), "speed on two threads over one", ours, theirs, details=times)


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    "small": small,
    "activations": activations,
    "width-1200": lambda: outputs_at(1200, compiled=(2, 2)),
    "width-16384": lambda: outputs_at(16_384, compiled=(4, 3), eager=6),
    "width-131072": lambda: outputs_at(131_072, compiled=(4, 3)),
    "many-classes": lambda: faster(shape(16_384, 100), compiled=1.3),
    "few-inputs": few_inputs,
    "many-inputs": many_inputs,
    "products": products_dominate,
    "autocast": under_autocast,
    "small-networks": small_networks,
    "probability": probability,
    "memory": memory,
    "growth": growth,
    "threads": threads,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    rows.report(lambda group: GROUPS[group](), rows.parse(parser, GROUPS, "runs/targets.json"))


if __name__ == "__main__":
    main()
