"""The least time and memory that a problem can take, and the memory that a contender will need."""

from dataclasses import replace
from typing import Any

import torch

from widegauss.bench.problems import COMPILED, Problem
from widegauss.ops.moments.tiles import budget


def trained_bytes(problem: Problem) -> int:
    first_layer = (problem.inputs or 0) * (1 if problem.scalar_std else 2)
    return problem.dtype.itemsize * problem.width * (first_layer + 2 * problem.classes)


def limits(problem: Problem, rates: dict[str, Any]) -> dict[str, float]:
    """The time of the matrix products or of moving the weights, and the gradients' memory."""
    q = problem.classes
    first_layer = 2 * (problem.inputs or 0) * (1 if problem.scalar_std else 2)  # x has no gradient
    entries_of_Q = q if problem.covariance == "diagonal" else q * (q + 1) // 2
    operations = 2 * problem.batch * problem.width * (first_layer + 3 * (2 * q + entries_of_Q))
    moved = 3 * trained_bytes(problem)  # read in each pass, and a gradient written
    seconds = max(operations / rates["matmul_gflops"], moved / rates["bandwidth_gb_per_s"]) / 1e9
    return {"seconds": seconds, "bytes": trained_bytes(problem)}


def held_bytes(problem: Problem) -> int:
    """The inputs, and the fused op's results and gradients, which each rival is checked against."""
    shapes = replace(problem, device="meta")
    return trained_bytes(problem) + sum(t.nbytes for t in [*shapes.tensors, *2 * shapes.incoming])


def working_bytes(problem: Problem, contender: str) -> int:
    """A generous guess at a call's peak memory, made without allocating any."""
    shapes = replace(problem, device="meta")
    outputs = trained_bytes(problem) + 4 * sum(t.nbytes for t in shapes.incoming)
    if contender == "fused":
        kept = budget(torch.device(problem.device)).kept_bytes
        return outputs + min(8 * problem.batch * problem.width, 2 * kept)
    saved: list[int] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        shapes.function("eager" if contender in COMPILED else contender)(*shapes.tensors)
    return outputs + sum(saved) + 2 * max(saved)
