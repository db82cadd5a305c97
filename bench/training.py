"""Measures training, certifying and predicting against their targets.

python -m bench.training [GROUP ...] [--data MNIST] [--released CHECKOUT] [--device cuda]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import torch
from sklearn.datasets import load_digits
from torch import Tensor

import widegauss as wg
from bench import rows
from bench.rows import Row
from bench.smoke import interleaved, sized
from widegauss._utils.precision import has_bfloat16
from widegauss.bench import machine
from widegauss.bench.timing import Work
from widegauss.certificates.inequalities import pac_bayes_bound
from widegauss.cli.recipes import read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network
from widegauss.sklearn import CertifiedClassifier
from widegauss.training.step import TrainingStep

ROOT = Path(__file__).resolve().parents[1]
Options = argparse.Namespace


def step_of_fit(
    net: wg.WideNet, x: Tensor, y: Tensor, batch: int, risk: str = "gaussian", **options: bool
) -> Work:
    """A step as `fit` takes it, the gathering of its batch included."""
    inputs, labels = net.prepare(net.place(x)), y.to(net.device)
    chosen = torch.randperm(len(x), device=net.device)[:batch]
    step = TrainingStep(
        net, wg.Objective(examples=len(x)), lr=1e-4, output_lr_factor=5, points=16, **options
    )
    return lambda: step(inputs.index_select(0, chosen), labels.index_select(0, chosen), risk, 1.0)


def step(options: Options) -> Iterator[Row]:
    """The mnist recipe's. Without --data it runs on noise of the same shape."""
    recipe, work = read_recipe("mnist"), "a step of `fit` on `mnist`"
    if options.data is None:
        net, work = wg.WideNet(784, 1200, 10), f"{work}, with noise for data"
        x, y = torch.randn(60_000, 784), torch.randint(10, (60_000,))
    else:
        data = recipe_data(recipe, options.data)
        net, (x, y) = recipe_network(recipe, data), data.train
    net, size = net.to(options.device), recipe.fit["batch_size"]
    batch, weight = net.prepare(net.place(x[:size])), net.weights()[0].detach().clone()
    hidden, grad_weight = batch @ weight.T, torch.empty_like(weight)

    def products() -> None:
        torch.mm(batch, weight.T, out=hidden)
        torch.mm(hidden.T, batch, out=grad_weight)

    rivals = {"step": step_of_fit(net, x, y, size), "torch.mm": products}
    if batch.is_cpu and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        # Each factor is laid out beforehand as oneDNN reads it fastest.
        pairs = [(batch, weight), (hidden.T.contiguous(), batch.T.contiguous())]
        linear = torch.ops.mkldnn._linear_pointwise
        rivals["oneDNN"] = lambda: [linear(a, b, None, "none", [], "") for a, b in pairs]
    times = interleaved(rivals, seconds=6, device=options.device)
    yield Row(work, "milliseconds", 1e3 * times["step"].median)
    for route, goal in {"oneDNN": 1.7, "torch.mm": None}.items():
        if route in times:
            ratio = times["step"].median / times[route].median
            yield Row(work, f"time over its two products by {route}", ratio, None, goal, times)


# Takes ten steps of `mnist` for each line that it reads, with the checkout on its path.
_STEPPER = """
import pathlib, sys
from bench.training import read_recipe, recipe_data, recipe_network, step_of_fit
recipe = read_recipe("mnist")
data = recipe_data(recipe, pathlib.Path(sys.argv[1]))
net = recipe_network(recipe, data).to(sys.argv[2])
step = step_of_fit(net, *data.train, recipe.fit["batch_size"], **dict.fromkeys(sys.argv[3:], True))
for _ in sys.stdin:
    print(float([step() for _ in range(10)][-1]), flush=True)
"""


def step_beside_released(options: Options) -> Iterator[Row]:
    """Needs --data and --released. Each checkout has a process, and they take turns."""
    if options.data is None or options.released is None:
        return
    command = [sys.executable, "-c", _STEPPER, str(options.data.resolve()), options.device]
    with ExitStack() as processes:

        def stepper(checkout: Path, *flags: str) -> Work:
            pipes = {"stdin": PIPE, "stdout": PIPE, "text": True}
            child = processes.enter_context(
                subprocess.Popen([*command, *flags], cwd=checkout, **pipes)
            )
            return lambda: (print(file=child.stdin, flush=True), float(child.stdout.readline()))

        steppers = {"float32": stepper(ROOT), "released": stepper(options.released)}
        if has_bfloat16(torch.device(options.device)):
            steppers["bfloat16"] = stepper(ROOT, "bfloat16")
        times = interleaved(steppers, seconds=20)
    for precision, goal in {"float32": 0.85, "bfloat16": 0.6}.items():
        if precision in times:
            work, ratio = (
                f"a step of `fit` on `mnist` in {precision}",
                times[precision].median / times["released"].median,
            )
            yield Row(work, "time over the last release's in float32", ratio, None, goal, times)


def many_classes(options: Options) -> Iterator[Row]:
    def step_with(classes: int, risk: str = "gaussian") -> Work:
        net = wg.WideNet(512, sized(2048, 16), classes).to(options.device)
        return step_of_fit(
            net, torch.randn(1280, 512), torch.randint(classes, (1280,)), sized(128, 4), risk
        )

    steps = {
        "1,000": step_with(1000),
        "sampled": step_with(1000, "surrogate"),
        "10,000": step_with(10_000),
    }
    times = interleaved(steps, seconds=5, device=options.device)
    work = "a step of `fit`: 1,000 classes, 512 inputs, width 2,048, batch 128"
    base = times["1,000"].median
    yield Row(
        work, "time over the sampled surrogate's", base / times["sampled"].median, None, 2, times
    )
    yield Row(work, "time at ten times the classes", times["10,000"].median / base, None, 11, times)

    steps.clear()
    peaks = {  # from nothing: the network, its gradients, Adam's state and the step's temporaries
        f"{classes:,}": machine.peak_bytes(lambda q=classes: step_with(q)(), options.device)
        for classes in (1000, 10_000)
    }
    if peaks["1,000"]:
        ratio = peaks["10,000"] / peaks["1,000"]
        yield Row(work, "memory at ten times the classes", ratio, at_most=11, details=peaks)


def predict(options: Options) -> Iterator[Row]:
    x, y = (each[: sized(None, 100)] for each in load_digits(return_X_y=True))
    classifier = CertifiedClassifier(epochs=3, mc_error=0.02).fit(x, y)
    one_by_one = [classifier.predict_proba(row[None]).argmax() for row in x[:300]]
    if classifier.predict(x)[:300].tolist() != classifier.classes_[one_by_one].tolist():
        raise AssertionError("predict differs from the full votes of each row alone")
    times = interleaved({"predict": lambda: classifier.predict(x)}, rounds=3, warmups=1)
    work = "`CertifiedClassifier.predict` on `digits`, 101 votes"
    yield Row(work, "rows in a second", len(x) / times["predict"].median, 4060, details=times)


def _train_mnist(checkout: Path, options: Options) -> dict[str, float]:
    """The whole command, in a process of its own, with its kernels built beforehand."""
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    data = [] if options.data is None else ["--data", str(options.data.resolve())]
    with tempfile.TemporaryDirectory() as folder:

        def run(*words: str) -> float:
            command = [sys.executable, "-m", "widegauss", *words, "--device", options.device]
            start = time.perf_counter()
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
            if done.returncode != 0:
                raise RuntimeError(done.stderr.decode(errors="replace"))
            return time.perf_counter() - start

        run("build")
        seconds = run("train", "mnist", *data, "--out", "run")
        found = json.loads(Path(folder, "run", "certificate.json").read_text())
    figures = ("empirical_risk", "kl", "examples", "delta", "prior_choices")
    without_sampling = pac_bayes_bound(*[found[name] for name in figures])
    return {
        "seconds": seconds,
        "bound": found["bound"],
        "monte_carlo_error": found["bound"] - without_sampling,
    }


def mnist(options: Options) -> Iterator[Row]:
    work, now = "`widegauss train mnist`", _train_mnist(ROOT, options)
    yield Row(work, "seconds", now["seconds"], details=now)
    yield Row(work, "certificate", now["bound"], at_most=0.258)
    yield Row(work, "Monte Carlo error in it", now["monte_carlo_error"], at_most=0.0005)
    if options.released is not None:
        then = _train_mnist(options.released, options)
        ratio = now["seconds"] / then["seconds"]
        yield Row(work, "time over the last release's", ratio, at_most=0.8, details=then)


GROUPS = {
    "step": step,
    "released-step": step_beside_released,
    "many-classes": many_classes,
    "predict": predict,
    "mnist": mnist,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    parser.add_argument("--released", type=Path, help="a checkout of the last release, to time too")
    parser.add_argument("--device", default="cpu")
    options = rows.parse(parser, GROUPS, "runs/training.json")
    if options.released is not None and not (options.released / "widegauss").is_dir():
        parser.error(f"--released is {options.released}, which holds no widegauss/")
    torch.manual_seed(0)
    rows.report(lambda group: GROUPS[group](options), options, options.device)


if __name__ == "__main__":
    main()
