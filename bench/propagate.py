"""How close `propagate` comes to real draws, and what it costs, beside four other methods.

python -m bench.propagate --data MNIST_FOLDER
"""

import argparse
import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import widegauss as wg
from bench import classifiers, nonlinear, wide_models
from bench.depth import mnist
from bench.parts import Record, run_parts
from bench.smoke import SMOKE, cases, interleaved, sized
from widegauss.bench.machine import peak_bytes
from widegauss.bench.timing import seconds_per_call
from widegauss.diagnostics import MomentError
from widegauss.propagation.noise.forms import Independent
from widegauss.propagation.trace.forward import Forward
from widegauss.propagation.trace.graph import Graph
from widegauss.propagation.trace.parameters import Parameter

IMAGES, DRAWS = sized((16, 1500), (2, 20))
# A parameter's deviation is this share of its tensor's root mean square. "weights" leaves out the
# biases and the norms' scales, and "parameters" does not. Pixels have variance 1.
NOISES = [("weights", 0.1), ("weights", 0.3), ("parameters", 0.3), ("input", 0.3)]
Moments = tuple[Tensor, Tensor]


class Case:
    """A model with noise on its parameters or on its input, and the ways to find its moments."""

    def __init__(self, model: nn.Module, x: Tensor, where: str, level: float) -> None:
        self.model, self.x = model, x
        self.input_std = level if where == "input" else None
        self.weights = {
            name: weight
            for name, weight in model.named_parameters()
            if where == "parameters" or (where == "weights" and weight.dim() > 1)
        }
        self.stds = {
            name: torch.full_like(weight, level * weight.square().mean().sqrt())
            for name, weight in self.weights.items()
        }

    def propagate(self) -> Moments:
        return wg.propagate(self.model, self.x, self.stds, self.input_std)

    def closed_form(self) -> Moments:
        return wg.propagate(self.model, self.x, self.stds, self.input_std, draws=0)

    def linearised(self) -> Moments:
        """vmap(jacrev), and its contraction."""

        def one(weights: dict[str, Tensor], image: Tensor) -> tuple[Tensor, Tensor]:
            return (functional_call(self.model, weights, image[None])[0],) * 2

        jacobian = vmap(jacrev(one, 0 if self.weights else 1, has_aux=True), (None, 0))
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it has no gradient
        with sdpa_kernel(SDPBackend.MATH):  # the others have no rule for vmap
            J, M = jacobian(self.weights, self.x)
        torch.backends.mha.set_fastpath_enabled(fast_path)
        pairs = [(J[name], std) for name, std in self.stds.items()] or [(J, self.input_std)]
        scaled = ((part * std).flatten(2) for part, std in pairs)
        return M, sum(part @ part.mT for part in scaled)

    def variances_alone(self) -> Moments:
        """`propagate`'s forward pass, with a full Q from the last layer's independent inputs."""
        body, last = self.model[:-1], str(len(self.model) - 1)
        with torch.enable_grad():
            parameters = [
                Parameter(name, self.weights[name], Independent(std))
                for name, std in self.stds.items()
                if not name.startswith(f"{last}.")
            ]
            forward, x = Forward(Graph(False, math.inf), parameters), self.x.clone()
            if self.input_std is not None:
                x = forward.noisy_input("x", x, x.new_tensor(self.input_std**2))
            with forward:
                features = functional_call(body, {p.name: p.stand_in for p in parameters}, x)
        return wg.output_moments(
            features,
            forward.records.operand(features).variance,
            self.model[-1].weight,
            self.stds.get(f"{last}.weight", 0.0),
            activation="identity",
            bias_mean=self.model[-1].bias,
            bias_std=self.stds.get(f"{last}.bias"),
        )

    def draw(self) -> Tensor:
        x = self.x if self.input_std is None else self.x + self.input_std * torch.randn_like(self.x)
        weights = {name: torch.normal(self.weights[name], std) for name, std in self.stds.items()}
        return functional_call(self.model, weights, x)

    def sampled(self, draws: int) -> Moments:
        outputs = torch.stack([self.draw() for _ in range(draws)], 1)
        centred = outputs - outputs.mean(1, keepdim=True)
        return outputs.mean(1), centred.mT @ centred / (draws - 1)


@functools.cache
def _images(folder: Path | None, device: str) -> list[tuple[Tensor, Tensor]]:
    return [(x.view(-1, 1, 28, 28).to(device), y.to(device)) for x, y in mnist(folder)]


@functools.cache
def _trained(name: str, folder: Path | None, device: str) -> nn.Module:
    with torch.enable_grad():
        return classifiers.trained(name, *_images(folder, device)[0])


def _timed(case: Case, device: str) -> dict[str, float]:
    """Seconds for a call."""
    plain = functools.partial(case.model, case.x)
    rivals = {"plain": plain, "draw": case.draw, "closed_form": case.closed_form}
    rivals["propagate"] = case.propagate
    timings = interleaved(rivals, seconds=0, rounds=3, warmups=1, device=device)
    return {name: timing.median for name, timing in timings.items()}


def comparison(options: argparse.Namespace) -> list[Record]:
    """Times and errors for a batch of 16 images.

    Sampling gets as many draws as fit in the time of `propagate`.
    """
    folder, device = options.data, options.device
    (x, y), records = _images(folder, device)[1], []
    for name in classifiers.CLASSIFIERS:
        model = _trained(name, folder, device)
        test_error = float((model(x[:2000]).argmax(1) != y[:2000]).float().mean())
        for where, level in (NOISES + [("input", 1.0)] * (name == "MLP"))[:: sized(1, 3)]:
            torch.manual_seed(0)
            case = Case(model, x[:IMAGES], where, level)
            real = torch.stack([case.draw() for _ in range(DRAWS)])
            seconds = _timed(case, device)
            *_, report = wg.propagate(model, case.x, case.stds, case.input_std, report=True)
            equal_draws = max(2, round(seconds["propagate"] / seconds["draw"]))
            moments = {
                "propagate": case.propagate(),
                "closed_form": case.closed_form(),
                "linearised": case.linearised(),
                "variances_alone": case.variances_alone(),
                "sampling": case.sampled(equal_draws),
            }
            record = {"model": name, "test_error": test_error, "noise": where, "level": level}
            record |= {"pairs": report.pairs, "ways": Counter(report.ways)}
            errors = {method: MomentError.of(*pair, real) for method, pair in moments.items()}
            records.append({**record, "seconds": seconds, "equal_draws": equal_draws, **errors})
    return records


def resnet18(options: argparse.Namespace) -> list[Record]:
    """The closed form, with 10 outputs and noise on every parameter, on images of 224 x 224."""
    device = options.device
    model, records = torchvision.models.resnet18(num_classes=10).to(device).eval(), []
    for batch in cases((2, 8)):
        case = Case(
            model,
            torch.randn(batch, 3, *sized((224, 224), (32, 32)), device=device),
            "parameters",
            0.02,
        )
        plain = interleaved({"plain": functools.partial(model, case.x)}, seconds=0, rounds=3)
        seconds = {"plain": plain["plain"].median}

        def run(case: Case = case, seconds: dict[str, float] = seconds) -> None:
            seconds["closed_form"] = seconds_per_call(case.closed_form, device=device)

        records.append({"batch": batch, "peak_bytes": peak_bytes(run, device), "seconds": seconds})
    return records


def _true_variances(model: nn.Module, x: Tensor, std: float) -> Tensor:
    """From two million draws."""
    step, count = sized((50_000, 40), (1000, 1))
    centre, sums = model(x), 0
    for _ in range(count):
        noisy = x + std * torch.randn(step, *x.shape, device=x.device)
        moved = (model(noisy.flatten(0, 1)).view(step, len(x), -1) - centre).double()
        sums = sums + torch.stack([moved.mean(0), moved.square().mean(0)]) / count
    return sums[1] - sums[0].square()


def formulas(options: argparse.Namespace) -> Iterator[Record]:
    """Each example's worst variance, under noise on the input. The last record has the totals."""
    totals = Counter()
    for seed, name in enumerate(cases(nonlinear.FORMULAS)):
        model, x, std = nonlinear.case(name, options.seed + seed, options.device)
        record, start = {"formula": name}, time.perf_counter()
        try:
            _, Q, report = wg.propagate(model, x, input_std=std, seed=options.seed, report=True)
        except ValueError as error:
            totals.update(formulas=1, refused=1)
            yield record | {"refused": str(error)}
            continue
        record |= {"seconds": time.perf_counter() - start, "pairs": report.pairs}
        true = (
            nonlinear.EXACT[name](x) if name in nonlinear.EXACT else _true_variances(model, x, std)
        )
        errors = ((Q.diagonal(0, 1, 2) - true) / true).nan_to_num(0).abs().amax(1)
        counts = {
            "off_by_30_percent": int((errors > 0.3).sum()),
            "over_thrice_the_reported": int((errors > 3 * report.variance_error + 0.003).sum()),
        }  # 0.003 is thrice the error of the true variance of a Gaussian
        totals.update(counts, formulas=1, examples=len(x))
        yield record | {"ways": Counter(report.ways), "worst_error": float(errors.max()), **counts}
    yield dict(totals)


def draws(options: argparse.Namespace) -> Iterator[Record]:
    """The cost of draws in plain passes: of one on a small model, and of a call on a large one."""
    device, pairs = options.device, sized(256, 8)
    layers = nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 8, device=device)
    for noise in "input_std", "weight_std":
        call = functools.partial(wg.propagate, model, x, **{noise: 0.3})
        rivals = {"plain": functools.partial(model, x), "none": functools.partial(call, draws=0)}
        rivals["many"] = functools.partial(call, draws=pairs)
        plain, none, many = (t.median for t in interleaved(rivals, device=device).values())
        yield {"model": "small", "noise": noise, "passes": (many - none) / (2 * pairs) / plain}
    if SMOKE:  # the large one is a download
        return
    model, image = (each.to(device) for each in wide_models.resnet18())
    x = nn.functional.interpolate(torch.cat([image, image.flip(3)]), 96, mode="area")
    stds = {name: 0.02 * weight.abs() for name, weight in model.named_parameters()}
    call = functools.partial(wg.propagate, model, x, stds, outputs=lambda y: y[:, :10], report=True)
    rivals = {"plain": functools.partial(model, x)}
    before = interleaved(rivals, seconds=1, device=device)["plain"].median
    start = time.perf_counter()
    report = call(progress=False)[2]
    seconds = time.perf_counter() - start
    after = interleaved(rivals, seconds=1, device=device)["plain"].median
    record = {"model": "resnet18", "pairs": report.pairs, "ways": Counter(report.ways)}
    yield record | {"seconds": seconds, "passes": 2 * seconds / (before + after)}


PARTS = {"comparison": comparison, "resnet18": resnet18, "formulas": formulas, "draws": draws}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    parser.add_argument("--seed", type=int, default=0, help="of the formulas' inputs and draws")
    with torch.no_grad():
        run_parts(parser, PARTS, "runs/propagate.json")


if __name__ == "__main__":
    main()
