"""`propagate` with thousands of outputs: its cost in plain passes, and its error beside sampling's.

python -m bench.many_outputs

It needs timm and transformers, which download resnet18 and distilgpt2. The real draws that the
errors are measured against take most of the time, so they are kept in `--draws`.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

import widegauss as wg
from bench import wide_models
from bench.parts import Record, run_parts
from bench.smoke import interleaved, sized
from widegauss.bench.machine import peak_bytes
from widegauss.bench.timing import Work, seconds_per_call


class Case(NamedTuple):
    """A weight's deviation is `level` times its size, and the input's is `level`."""

    name: str
    load: Callable[[], tuple[nn.Module, Tensor]]
    noisy: str  # "input", or a part of the names of the noisy parameters
    level: float
    covariance: str = "low_rank"
    reference_draws: int = 4000


CASES = [
    Case("resnet18", wide_models.resnet18, "input", 0.001),
    Case("resnet18", wide_models.resnet18, "input", 0.05, reference_draws=2000),
    Case("resnet18", wide_models.resnet18, "", 0.002),
    Case("distilgpt2", wide_models.distilgpt2, "lora", 0.3, reference_draws=2000),
    Case("unet28", functools.partial(wide_models.unet, 28), "", 0.1, reference_draws=20_000),
    Case("unet64", functools.partial(wide_models.unet, 64), "", 0.1, reference_draws=20_000),
    Case("unet64", functools.partial(wide_models.unet, 64), "", 0.1, "diagonal", 20_000),
]


class Noisy:
    def __init__(self, case: Case, device: str) -> None:
        self.model, self.x = (each.to(device) for each in case.load())
        self.input_std = case.level if case.noisy == "input" else None
        self.weights = {n: p for n, p in self.model.named_parameters() if case.noisy in n}
        self.stds = {name: case.level * weight.abs() for name, weight in self.weights.items()}

    def draw(self) -> Tensor:
        x = self.x if self.input_std is None else self.x + self.input_std * torch.randn_like(self.x)
        weights = {
            name: torch.addcmul(weight, self.stds[name], torch.randn_like(weight))
            for name, weight in self.weights.items()
        }
        return functional_call(self.model, weights, x).flatten()


def real_draws(case: Case, noisy: Noisy, folder: Path) -> Tensor:
    """[draws, q]"""
    path = folder / f"{case.name}-{case.noisy or 'all'}-{case.level}{sized('', '-smoke')}.pt"
    if not path.exists():
        torch.manual_seed(1)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(torch.stack([noisy.draw() for _ in range(sized(case.reference_draws, 8))]), path)
    return torch.load(path, noisy.x.device)


def _root(square: Tensor) -> float:
    return math.sqrt(max(float(square), 0))


def errors(M: Tensor, Q: Tensor | wg.LowRank, real: Tensor, equal_draws: float) -> Record:
    """Relative errors, less the part that the `real` draws' own error explains, and what plain
    sampling with `equal_draws` has on average. Q's is in the Frobenius norm."""
    n, centred = len(real), real - real.mean(0)
    variance = centred.square().mean(0)
    found = (Q.variance if isinstance(Q, wg.LowRank) else Q).flatten()
    of_one_draw = (centred.square() / variance - 1).square().mean()
    record = {
        "mean": _root(((M.flatten() - real.mean(0)).square() / variance).mean() - 1 / n),
        "variances": _root((found / variance - 1).square().mean() - of_one_draw / n),
        "variances_by_sampling": _root(of_one_draw / equal_draws),
    }
    if isinstance(Q, wg.LowRank):
        factor, diagonal = Q.factor.flatten(0, -2), Q.diagonal.flatten()
        some = centred[:4000]
        gram, m = (some @ some.T).double(), len(some)
        fourth = gram.diagonal().square().mean()
        size = (gram.square().sum() - m * fourth) / (m * (m - 1))  # of the true Q, squared
        own = (factor.T @ factor).square().sum() + (diagonal * (2 * found - diagonal)).sum()
        common = (some @ factor).square().sum() / m + diagonal @ some.square().mean(0)
        record["Q"] = _root((own - 2 * common + size) / size)
        record["Q_by_sampling"] = _root((fourth / size - 1) / equal_draws)
    return record


def _turn(work: Work, rivals: dict[str, Work], device: str) -> list[float]:
    """How many calls of each rival, just before and after, take the time of `work`; and that."""
    before = interleaved(rivals, seconds=1, device=device)
    seconds = seconds_per_call(work, device=device)
    after = interleaved(rivals, seconds=1, device=device)
    return [*(2 * seconds / (before[name].median + after[name].median) for name in rivals), seconds]


def estimates(options: argparse.Namespace) -> Iterator[Record]:
    for case in (case for case in CASES if case.name in options.models):
        noisy = Noisy(case, options.device)
        real = real_draws(case, noisy, options.draws)
        arguments = noisy.model, noisy.x, noisy.stds, noisy.input_std
        settings = {"covariance": case.covariance, "report": True, "progress": False}
        propagate = functools.partial(wg.propagate, *arguments, **settings)
        M, Q, report = propagate()
        rivals = {"plain": functools.partial(noisy.model, noisy.x), "draw": noisy.draw}
        turns = [_turn(propagate, rivals, options.device) for _ in range(sized(3, 1))]
        passes, draws, seconds = map(statistics.median, zip(*turns, strict=True))
        record = {"model": case.name, "noise": case.noisy or "all", "level": case.level}
        record |= {"covariance": case.covariance, "way": report.ways[0], "pairs": report.pairs}
        record |= {"samples": report.samples, "seconds": seconds, "passes": passes}
        yield record | errors(M, Q, real, draws)


def last_layer(options: argparse.Namespace) -> Iterator[Record]:
    """With `draws=0`, a deviation for each weight, and the exact variances beside it."""
    resnet, image = wide_models.resnet18()
    resnet.fc = nn.Linear(512, 1000).requires_grad_(False)
    wide = nn.Sequential(resnet, nn.ReLU(), nn.Linear(1000, sized(20_000, 200))).requires_grad_(
        False
    )
    unet, picture = wide_models.unet(sized(256, 28))
    cases = [(resnet, image, "fc", form) for form in ("full", "diagonal", "low_rank")]
    cases += [(wide, image.expand(4, -1, -1, -1), "2", form) for form in ("diagonal", "low_rank")]
    for model, x, name, covariance in [*cases, (unet, picture, "head", "diagonal")]:
        model, x = model.to(options.device), x.to(options.device)
        layer, seen = model.get_submodule(name), []
        stds = {key: 0.1 * weight.abs() for key, weight in layer.named_parameters()}
        with layer.register_forward_pre_hook(lambda _, args, seen=seen: seen.extend(args)):
            model(x)
        exact = functional_call(layer, {key: std**2 for key, std in stds.items()}, seen[0] ** 2)
        stds = {f"{name}.{key}": std for key, std in stds.items()}
        propagate = functools.partial(wg.propagate, model, x, stds, covariance=covariance, draws=0)
        Q = propagate()[1]
        found = {"full": lambda Q: Q.diagonal(0, 1, 2), "low_rank": lambda Q: Q.variance}
        error = (found.get(covariance, torch.clone)(Q) / exact - 1).abs().max()
        rivals = {"plain": functools.partial(model, x), "propagate": propagate}
        timings = interleaved(rivals, rounds=15, device=options.device)
        plain, ours = (timing.median for timing in timings.values())
        record = {"outputs": exact[0].numel(), "batch": len(x), "covariance": covariance}
        yield record | {"passes": ours / plain, "largest_error": float(error)}


def probabilities(options: argparse.Namespace) -> Iterator[Record]:
    """`class_probabilities` for one row of 50,257 classes."""
    M = 3 * torch.randn(1, sized(50_257, 100), device=options.device)
    low_rank = wg.LowRank(0.1 * torch.randn(*M.shape, 32, device=M.device), torch.rand_like(M))
    for form, Q in {"diagonal": low_rank.variance, "low_rank": low_rank}.items():
        work = functools.partial(wg.class_probabilities, M, Q, "softmax")
        peak = peak_bytes(work, options.device)
        yield {"covariance": form, "peak_bytes": peak, "seconds": seconds_per_call(work)}


PARTS = {"probabilities": probabilities, "last_layer": last_layer, "estimates": estimates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    models = list(dict.fromkeys(case.name for case in CASES))
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--draws", type=Path, default=Path("runs/real_draws"))
    with torch.no_grad():
        run_parts(parser, PARTS, "runs/many_outputs.json")


if __name__ == "__main__":
    main()
