"""Times the CUDA kernels at large shapes, and finds where cuBLAS and cuSOLVER should take over.

python -m bench.gpu [GROUP ...] [--out FILE.json]
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import widegauss as wg
from bench import rows
from bench.rows import Row
from widegauss.bench import rivals
from widegauss.bench.problems import with_tf32
from widegauss.bench.timing import Work, interleaved
from widegauss.ops import factored
from widegauss.ops.moments import contraction
from widegauss.ops.selftest import Inputs

# Rows, units, outputs and activation. The first has the targets, which are for an H100.
SHAPES = [
    (1024, 2**18, 10, "relu"),
    (1024, 2**18, 2, "relu"),
    (1024, 2**18, 10, "sin"),
    (8, 2**20, 10, "relu"),
]


def _layer(batch: int, units: int, outputs: int) -> list[Tensor]:
    mean, var = torch.randn(batch, units, device="cuda"), torch.rand(batch, units, device="cuda")
    weights = torch.randn(outputs, units, device="cuda"), torch.rand(outputs, units, device="cuda")
    return [t.requires_grad_() for t in (mean, var + 0.5, *weights)]


def _both_ways(op: Callable[..., Any], tensors: list[Tensor]) -> Work:
    """Forward and backward, with every gradient."""
    incoming = [torch.randn_like(result) for result in op(*tensors)]
    return lambda: torch.autograd.grad(op(*tensors), tensors, incoming)


def large_shapes() -> Iterator[Row]:
    for shape in SHAPES:
        batch, units, outputs, activation = shape
        tensors = _layer(batch, units, outputs)
        compiled = torch.compile(rivals.output_moments, dynamic=False)
        work = {
            "widegauss": _both_ways(partial(wg.output_moments, activation=activation), tensors),
            "torch.compile": with_tf32()(
                _both_ways(partial(compiled, activation=activation), tensors)
            ),
            "copy": partial(torch.empty_like(tensors[0]).copy_, tensors[0].detach()),
        }
        times = interleaved(work, seconds=1, device="cuda")
        ours, has_targets = times["widegauss"].median, shape == SHAPES[0]
        name = f"`output_moments`, {batch:,} × {units:,}, {outputs} classes, {activation}"
        yield Row(name, "milliseconds", 1e3 * ours, None, 3 if has_targets else None, times)
        speedup = times["torch.compile"].median / ours
        yield Row(name, "speed over `torch.compile` with TF32", speedup, 3 if has_targets else None)
        # The op must move six such matrices (two read twice, two written), and a copy moves two.
        yield Row(name, "share of a copy's bandwidth", 3 * times["copy"].median / ours)


def _handover(name: str, thresholds: dict[str, Any], work: Work) -> Row:
    def with_threshold(least: float) -> None:
        with mock.patch.dict(thresholds, cuda=least):
            work()

    routes = {"kernel": partial(with_threshold, math.inf), "library": partial(with_threshold, 0)}
    times = interleaved(routes, seconds=0, rounds=3, device="cuda")
    ratio = times["kernel"].median / times["library"].median
    return Row(name, "the kernel's time over the library's", ratio, details=times)


def cublas() -> Iterator[Row]:
    routes = {"full": contraction.FULL_OUTPUTS, "diagonal": contraction.DIAGONAL_OUTPUTS}
    for covariance, thresholds in routes.items():
        op = partial(wg.output_moments, covariance=covariance)
        for batch, units in ((256, 2048), (512, 2**15)):
            for outputs in (16, 17, 24, 32, 48, 64, 128):
                name = f"{covariance} Q, {batch} × {units:,}, {outputs} outputs"
                yield _handover(name, thresholds, _both_ways(op, _layer(batch, units, outputs)))


def cusolver() -> Iterator[Row]:
    for batch in (128, 1024):
        for classes in (32, 64, 96, 128, 192, 256):
            M, Q, target = (t.cuda() for t in Inputs(torch.float32).classification(batch, classes))
            work = partial(wg.error_probability, M.requires_grad_(), Q, target, points=16)
            name = f"`error_probability`, batch {batch:,}, {classes} classes"
            yield _handover(name, factored.LIBRARY_CLASSES, work)


GROUPS = {"large-shapes": large_shapes, "cublas": cublas, "cusolver": cusolver}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options = rows.parse(parser, GROUPS, "runs/gpu.json")
    if not torch.cuda.is_available():
        parser.exit(2, "there is no CUDA device, so nothing was timed\n")
    torch.manual_seed(0)
    rows.report(lambda group: GROUPS[group](), options, "cuda")


if __name__ == "__main__":
    main()
