"""Times every public op, small and large, beside its nearest neighbour in plain torch.

python -m bench.ops [--only OP ...] [--out FILE.json]

Each call is a forward and a backward pass. The neighbour is the same formula in eager torch, or
where there is none, torch's own function on one draw of the noise.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import widegauss as wg
from bench import rivals
from bench.parts import Record, run_parts
from bench.smoke import interleaved, sized
from widegauss.bench import rivals as network_rivals
from widegauss.bench.machine import peak_bytes
from widegauss.bench.problems import Problem, both_ways
from widegauss.bench.timing import Work


class Case(NamedTuple):
    work: str
    tensors: list[Tensor]
    ours: Callable[..., Any]
    neighbour: Callable[..., Any]
    neighbour_is: str = "the formula"


Cases = Callable[[bool], Iterator[Case]]  # from whether they are large


def gaussian(*shape: int, scale: float = 1.0) -> list[Tensor]:
    """Means, and variances or deviations."""
    mean, spread = torch.randn(shape), 0.5 + torch.rand(shape)
    return [(scale * t).requires_grad_() for t in (mean, spread)]


def step(function: Callable[..., Any], tensors: list[Tensor]) -> Work:
    results = function(*tensors)
    results = [results] if isinstance(results, Tensor) else results
    return both_ways(function, tensors, [torch.randn_like(result) for result in results])


def activation_moments(large: bool) -> Iterator[Case]:
    rows, width = (256, 4096) if large else (32, 50)
    for name in ("relu", "silu"):
        forms = (wg.activation_moments, network_rivals.activation_moments)
        yield Case(name, gaussian(rows, width), *(partial(f, activation=name) for f in forms))
    mish = partial(wg.activation_moments, activation=functional.mish)
    neighbour = rivals.on_one_draw(functional.mish)
    yield Case("a callable", gaussian(min(rows, 32), width), mish, neighbour, "one draw")


def of_problem(problem: Problem) -> Iterator[Case]:
    yield Case(problem.covariance, problem.tensors, *map(problem.function, ("fused", "eager")))


def output_moments(large: bool) -> Iterator[Case]:
    width, batch = (16_384, 256) if large else (50, 32)
    yield from of_problem(Problem(width, 10, batch=batch))
    yield from of_problem(Problem(width, 100, batch=batch, covariance="diagonal"))


def network_moments(large: bool) -> Iterator[Case]:
    width, inputs, batch = (4096, 784, 256) if large else (50, 13, 32)
    yield from of_problem(Problem(width, 10, inputs=inputs, batch=batch))
    yield from of_problem(Problem(width, 100, inputs=inputs, batch=batch, covariance="diagonal"))


def deep_moments(large: bool) -> Iterator[Case]:
    rows, width = (256, 1024) if large else (32, 50)
    weights = [t for size in (width, width, 10) for t in gaussian(size, width, scale=width**-0.5)]

    def ours(x: Tensor, *weights: Tensor) -> Any:
        return wg.deep_moments(x, list(zip(weights[::2], weights[1::2], strict=True)))

    tensors = [torch.randn(rows, width), *weights]
    yield Case("two hidden layers", tensors, ours, rivals.local_reparameterisation, "one draw")


def linear_moments(large: bool) -> Iterator[Case]:
    rows, width = (256, 1024) if large else (32, 50)
    tensors = gaussian(rows, width) + gaussian(width, width)
    yield Case("", tensors, wg.linear_moments, rivals.linear_moments)


def conv_moments(large: bool) -> Iterator[Case]:
    rows, channels, side = (16, 64, 32) if large else (8, 4, 8)
    tensors = gaussian(rows, channels, side, side) + gaussian(channels, channels, 3, 3)
    yield Case("3 x 3", tensors, wg.conv_moments, rivals.conv_moments)


def pool_moments(large: bool) -> Iterator[Case]:
    tensors = gaussian(16, 64, 32, 32) if large else gaussian(8, 4, 8, 8)
    average = partial(wg.pool_moments, kernel_size=2)
    yield Case("average, 2 x 2", tensors, average, rivals.average_of_four)
    for side in (2, 3):
        ours = partial(wg.pool_moments, kernel_size=side, mode="max", stride=2)
        drawn = rivals.on_one_draw(partial(functional.max_pool2d, kernel_size=side, stride=2))
        yield Case(f"maximum, {side} x {side}", tensors, ours, drawn, "one draw")


def of_logits(
    large: bool, ours: Callable[..., Tensor], plain: Callable[..., Tensor], low_rank: bool = True
) -> Iterator[Case]:
    """`ours(M, Q, labels)` for each form of Q, beside `plain(draw, labels)`."""

    def case(work: str, tensors: list[Tensor]) -> Case:
        rows, classes = tensors[0].shape
        labels = torch.randint(classes, (rows,))
        return Case(
            f"{work}, {rows} x {classes:,}",
            [tensor.detach().requires_grad_() for tensor in tensors],
            lambda M, *Q: ours(M, Q[0] if len(Q) == 1 else wg.LowRank(*Q), labels),
            rivals.on_one_draw(lambda draw: plain(draw, labels)),
            "one draw",
        )

    yield case("variances", gaussian(*((256, 1000) if large else (32, 10))))
    rows, classes = (64, 100) if large else (32, 10)
    M, D = gaussian(rows, classes)
    factor = torch.randn(rows, classes, classes) * classes**-0.5
    yield case("full", [M, wg.LowRank(factor, D).dense()])
    if low_rank:
        rows, classes, rank = (4, 50_257, 32) if large else (8, 500, 4)
        M, D = gaussian(rows, classes)
        yield case(f"rank {rank}", [M, torch.randn(rows, classes, rank) * rank**-0.5, D])


def _loss(draw: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(draw, labels, reduction="none")


def class_probabilities(large: bool) -> Iterator[Case]:
    for link in ("softmax", "argmax"):
        ours = partial(lambda link, M, Q, _: wg.class_probabilities(M, Q, link), link)
        for case in of_logits(large, ours, lambda draw, _: draw.softmax(1)):
            yield case._replace(work=f"{link}, {case.work}")


def expected_gaussian_nll(large: bool) -> Iterator[Case]:
    M, D = gaussian(*((256, 4096) if large else (32, 1)))
    forms = (wg.expected_gaussian_nll, rivals.expected_gaussian_nll)
    yield Case("", [M, D, torch.randn_like(M)], *(partial(f, noise_var=0.1) for f in forms))


def gaussian_kl(large: bool) -> Iterator[Case]:
    mean, std = gaussian(*((1024, 4096) if large else (10, 50)))
    tensors = [mean, std, torch.randn_like(mean), torch.tensor(0.5)]
    yield Case("", tensors, wg.gaussian_kl, rivals.gaussian_kl)


def kl_inverse(large: bool) -> Iterator[Case]:
    tensors = [(0.01 + 0.3 * torch.rand(65_536 if large else 1)).requires_grad_() for _ in range(2)]
    yield Case("", tensors, wg.kl_inverse, wg.reference.kl_inverse)


OPS: dict[str, Cases] = {
    "activation_moments": activation_moments,
    "output_moments": output_moments,
    "network_moments": network_moments,
    "deep_moments": deep_moments,
    "linear_moments": linear_moments,
    "conv_moments": conv_moments,
    "pool_moments": pool_moments,
    "expected_gaussian_nll": expected_gaussian_nll,
    "expected_cross_entropy": partial(of_logits, ours=wg.expected_cross_entropy, plain=_loss),
    "class_probabilities": class_probabilities,
    **{
        name: partial(of_logits, ours=getattr(wg, name), plain=_loss, low_rank=False)
        for name in ("error_probability", "log_correct_probability")
    },
    "gaussian_kl": gaussian_kl,
    "kl_inverse": kl_inverse,
}


def measure(cases: Cases, options: argparse.Namespace) -> Iterator[Record]:
    torch.set_default_device(None if options.device == "cpu" else options.device)
    for large in sized((False, True), (False,)):
        torch.manual_seed(0)
        for case in cases(large):
            functions = {"ours": case.ours, "neighbour": case.neighbour}
            steps = {name: step(function, case.tensors) for name, function in functions.items()}
            turns = {"seconds": 0.7, "rounds": 3, "warmups": 1 if large else 2}
            times = interleaved(steps, **turns, device=options.device)
            peaks = {name: peak_bytes(work, options.device) or 0 for name, work in steps.items()}
            yield {
                "work": case.work,
                "large": large,
                "neighbour": case.neighbour_is,
                "ms": round(1e3 * times["ours"].median, 3),
                "time_over_neighbour": round(times["ours"].median / times["neighbour"].median, 2),
                "inputs_mb": round(sum(tensor.nbytes for tensor in case.tensors) / 1e6, 1),
                **{f"{name}_mb": round(peak / 1e6, 1) for name, peak in peaks.items()},
            }


def main() -> None:
    parts = {name: partial(measure, cases) for name, cases in OPS.items()}
    run_parts(argparse.ArgumentParser(description=__doc__), parts, "runs/ops.json")


if __name__ == "__main__":
    main()
