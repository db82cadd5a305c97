"""Runs the PTX that nvcc makes in GPGPU-Sim, with no GPU: its values, its cycles, and a training.

python -m bench.simulate --simulator DIR [values] [cycles] [train] [--released CHECKOUT]
"""

import argparse
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import widegauss as wg
from bench import rows
from bench.rows import Row
from bench.simulator import LOWEST_LATENCY, VALUES_ONLY, Launch, Simulator, compile_driver
from widegauss.activations import resolve
from widegauss.native.build import source_folder
from widegauss.ops.selftest import TOLERANCES, Inputs
from widegauss.reference.lattice import steps_on

# isort: split
# bench.simulator has put the tests' folder on the path.
from comparison import Comparison
from emulator import EmulatorError
from kernel_cases import CASES
from pretend_gpu import GPU, PretendGpu

Start = Callable[..., Simulator]
# Rows, units, outputs, activation, and the most cycles over the released kernel's. The simulator
# times some 200,000 instructions a second, so the costlier kernels get less to do.
LAYERS = [
    (64, 1024, 10, "relu", 0.7),
    (32, 1024, 2, "relu", 1.0),
    (32, 1024, 4, "relu", 1.0),
    (32, 512, 16, "relu", 1.0),
    (16, 256, 20, "relu", 1.0),
    (32, 512, 10, "sin", 1.0),
    (8, 1024, 10, "relu", 1.0),
]
# Rows and classes, on the 16 points of `fit`. A batch of 500 gives the simulated GPU's
# multiprocessors about 11 rows each.
CLASSIFICATIONS = [(11, 10, 0.6), (11, 40, 0.6)]


def values(start: Start, options: argparse.Namespace) -> Iterator[Row]:
    """Every case of the emulator. One that stops the simulator counts as an infinite error."""
    with closing(start(VALUES_ONLY, wanted_blocks=8)) as simulator:
        compare = Comparison(simulator, lambda tensor: tensor)
        for dtype, tolerance in TOLERANCES.items():
            for name, case in CASES.items():
                if options.only not in name or (dtype == torch.float64 and "16_bits" in name):
                    continue
                try:
                    error, details = case(compare, Inputs(dtype)), {}
                except EmulatorError as stop:
                    error, details = math.inf, {"stopped": str(stop)[-500:]}
                yield Row(f"{name}, {dtype}", "error", error, None, tolerance, details)


def _timed_launches(simulator: Simulator, only: str) -> Iterator[tuple[str, float, list[Launch]]]:
    """Each op's name, its target, and its kernels."""
    draw = Inputs(torch.float32)
    for batch, units, outputs, activation, target in LAYERS:
        name = f"`output_moments`, {batch} × {units:,}, {outputs} classes, {activation}"
        if only in name:
            args = (*draw.layer(batch, units, outputs), resolve(activation).kind, 0.0, False)
            M, Q = simulator.output_moments(*args)
            yield f"{name}, forward", target, simulator.launches
            simulator.output_moments_backward(M, Q, *args, 15)
            yield f"{name}, backward", target, simulator.launches
    for batch, classes, target in CLASSIFICATIONS:
        name = f"`error_probability`, batch {batch}, {classes} classes"
        if only in name:
            lattice = torch.tensor(1), steps_on(torch.device("cpu"), 16, classes - 2), 16
            simulator.error_probability(*draw.classification(batch, classes), *lattice, False, True)
            yield name, target, simulator.launches


def cycles(start: Start, options: argparse.Namespace) -> Iterator[Row]:
    """In float32, on one multiprocessor, with two blocks wanted."""

    def measure(**choice: Path) -> dict[str, tuple[float, list[Launch]]]:
        """One simulator at a time: an idle one keeps a core busy."""
        settings = [LOWEST_LATENCY] if options.lowest_latency else []
        with closing(start(*settings, wanted_blocks=2, **choice)) as simulator:
            return {
                name: (goal, ran) for name, goal, ran in _timed_launches(simulator, options.only)
            }

    released = options.released and measure(sources=options.released.resolve() / "csrc")
    for name, (target, launches) in measure().items():
        total = sum(launch.cycles for launch in launches)
        yield Row(name, "simulated cycles", total, details={"kernels": launches})
        for figure in ("instructions", "registers", "spilled_bytes"):
            yield Row(name, figure.replace("_", " "), getattr(launches[0], figure))
        if released:
            _, then = released[name]
            ratio = total / sum(launch.cycles for launch in then)
            yield Row(name, "over the released cycles", ratio, None, target, {"kernels": then})


def train(start: Start, options: argparse.Namespace) -> Iterator[Row]:
    """Takes steps on real digits and certifies, with every fused op served from PTX."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.from_numpy(images[:600]).float() / 8, torch.from_numpy(labels[:600])

    def run(device: torch.device) -> tuple[list[torch.Tensor], wg.Certificate]:
        net = wg.WideNet(64, 32, 10, prior_std=0.1, prior_mean_scale=[1.0, 0.0]).to(device)
        rest = wg.learn_prior(net, x, y, standardize=True, epochs=6, lr=0.05, progress=False)
        wg.fit(net, rest, epochs=1, batch_size=50, progress=False)
        certificate = wg.certify(net, rest, passes=16, progress=False)
        return [weight.detach().cpu() for weight in net.weights()], certificate

    warnings.simplefilter("ignore", wg.RedrawWarning)
    expected, on_cpu = run(torch.device("cpu"))
    with closing(start(VALUES_ONLY, wanted_blocks=8)) as simulator, PretendGpu(simulator) as gpu:
        found, simulated = run(GPU)
    name = "600 digits, width 32"
    yield Row(name, "ops served from PTX", len(gpu.launches), at_least=100)
    gap = max(float((a - b).abs().max()) for a, b in zip(found, expected, strict=True))
    yield Row(name, "largest gap from the CPU's weights", gap, at_most=1e-3)
    yield Row(name, "certificate", simulated.bound)
    # Each certificate makes its own draws.
    yield Row(name, "gap from the CPU's", abs(simulated.bound - on_cpu.bound), at_most=0.05)


GROUPS = {"values": values, "cycles": cycles, "train": train}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulator", type=Path, required=True, help="see docs/cuda.md")
    parser.add_argument("--released", type=Path, help="a checkout of the last release, to time too")
    parser.add_argument("--only", default="", help="the cases or timings with this in their name")
    parser.add_argument("--lowest-latency", action="store_true", help="nearer a real GPU's")
    options = rows.parse(parser, GROUPS, "runs/simulated.json")
    simulator = options.simulator.resolve()
    with tempfile.TemporaryDirectory() as folder:

        @cache
        def program(sources: Path) -> Path:
            return compile_driver(simulator, sources, Path(tempfile.mkdtemp(dir=folder)))

        def start(*settings: str, sources: Path | None = None, **geometry: int) -> Simulator:
            return Simulator(simulator, program(sources or source_folder()), *settings, **geometry)

        rows.report(lambda group: GROUPS[group](start, options), options)


if __name__ == "__main__":
    main()
