"""`propagate` beside laplace-torch, and the time of a joint Q.

python -m bench.posteriors --data MNIST_FOLDER
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from laplace import Laplace
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import widegauss as wg
from bench import classifiers
from bench.depth import mnist
from bench.parts import Record, run_parts
from bench.smoke import interleaved, sized

IMAGES, JOINT_IMAGES, FITTED_ON = sized((64, 8, 500), (2, 2, 10))
FORMS = [("all", "diag"), ("all", "kron")]
FORMS += [("last_layer", structure) for structure in ("diag", "kron", "full")]
FORMS += [("subnetwork", "diag"), ("subnetwork", "full")]


@functools.cache
def _lenet(folder: Path | None, device: str) -> tuple[nn.Module, Tensor, Tensor, Tensor]:
    """The trained model, training images with their labels, and test images."""
    (x, y), (test, _) = ((x.view(-1, 1, 28, 28).to(device), y.to(device)) for x, y in mnist(folder))
    return classifiers.trained("LeNet", x, y).requires_grad_(), x, y, test


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _beside_the_library(model: nn.Module, posterior: Any, x: Tensor) -> Record:
    propagate = torch.no_grad()(functools.partial(wg.propagate, model, posterior=posterior))
    (M, Q), few = propagate(x), x[:JOINT_IMAGES]
    expected = posterior._glm_predictive_distribution(x)
    joint = posterior._glm_predictive_distribution(few, joint=True)[1]
    record = {"M": _error(M, expected[0]), "Q": max(map(_error, Q, expected[1]))}
    record["joint_Q"] = _error(propagate(few, joint=True)[1], joint)
    rivals = {
        "laplace": functools.partial(posterior, x),
        "propagate": lambda: wg.class_probabilities(*propagate(x), link="softmax"),
    }
    timings = interleaved(rivals, rounds=3, warmups=1, device=x.device)
    seconds = {name: timing.median for name, timing in timings.items()}
    return {**record, "seconds": seconds, "speed": seconds["laplace"] / seconds["propagate"]}


def forms(options: argparse.Namespace) -> Iterator[Record]:
    """On LeNet: the moments' relative errors, and the time to class probabilities for 64 images.

    The subnetwork is the thousand largest weights.
    """
    folder, device = options.data, options.device
    model, x, y, test = _lenet(folder, device)
    largest = nn.utils.parameters_to_vector(model.parameters()).abs().topk(sized(1000, 20)).indices
    for subset, structure in FORMS[:: sized(1, 3)]:
        chosen = {"subnetwork_indices": largest} if subset == "subnetwork" else {}
        posterior = Laplace(model, "classification", subset, structure, **chosen)
        posterior.fit(DataLoader(TensorDataset(x[:FITTED_ON], y[:FITTED_ON]), 50))
        record = _beside_the_library(model, posterior, test[:IMAGES])
        yield {"weights": subset, "structure": structure, **record}


def joint(options: argparse.Namespace) -> Iterator[Record]:
    """With a deviation for each weight, at some inputs and at ten times as many."""
    folder, device = options.data, options.device
    lenet, *_, test = _lenet(folder, device)
    hidden = nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh()
    mlp, points = (
        nn.Sequential(*hidden, nn.Linear(50, 1)).to(device),
        torch.randn(sized(4000, 20), 6),
    )
    for name, model, x in ("MLP", mlp, points.to(device)), ("LeNet", lenet, test[: sized(300, 10)]):
        stds = {key: 0.05 * weight.detach().abs() for key, weight in model.named_parameters()}
        for method in "linear", "moments":
            propagate = functools.partial(wg.propagate, model, method=method, joint=True)
            sizes = len(x) // 10, len(x)
            rivals = {str(size): functools.partial(propagate, x[:size], stds) for size in sizes}
            with torch.no_grad():
                timings = interleaved(rivals, rounds=3, warmups=1, device=device)
            seconds = {size: timing.median for size, timing in timings.items()}
            few, many = seconds.values()
            yield {"model": name, "method": method, "seconds": seconds, "ratio": many / few}


PARTS = {"forms": forms, "joint": joint}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    run_parts(parser, PARTS, "runs/posteriors.json")


if __name__ == "__main__":
    main()
