"""Variational inference for a wide network with 100 classes, in a plain torch loop.

The task is to read two-digit numbers. One network is trained for equal times on the same objective,
the negative ELBO: with the expected loss from the ops, and with the local reparameterisation trick,
which samples it. Real draws of the networks judge both.

    python examples/elbo_classifier.py [SECONDS]
"""

import math
import sys
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional

import widegauss as wg

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 20.0
WIDTH, CLASSES, BATCH = 2048, 100, 256
RATE = 0.04  # near the best for both
SHAPES = [(WIDTH, 128), (CLASSES, WIDTH)]
PRIOR_STDS = [math.sqrt(2 / inputs) for _, inputs in SHAPES]
Loss = Callable[..., Tensor]

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data).float() / 8 - 0.6, torch.tensor(digits.target)
pairs = torch.randint(len(labels), (20_000, 2))
x, y = images[pairs].flatten(1), 10 * labels[pairs[:, 0]] + labels[pairs[:, 1]]


def expected_loss(x: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
    M, D = wg.network_moments(x, *weights, covariance="diagonal")
    return wg.expected_cross_entropy(M, D, y).mean()


def sampled_loss(x: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
    def layer(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        centre, var = x @ mean.T, x.square() @ std.square().T
        return torch.addcmul(centre, (var + 1e-12).sqrt(), torch.randn_like(centre))

    return functional.cross_entropy(layer(layer(x, *weights[:2]).relu(), *weights[2:]), y)


def objective(loss: Loss, rows: Tensor | slice, parameters: list[Tensor]) -> Tensor:
    """The negative ELBO for each example. `parameters` are each layer's mean and log deviation."""
    mean0, log_std0, mean1, log_std1 = parameters
    first, second = (mean0, log_std0.exp()), (mean1, log_std1.exp())
    kl = wg.gaussian_kl(*first, 0.0, PRIOR_STDS[0]) + wg.gaussian_kl(*second, 0.0, PRIOR_STDS[1])
    return loss(x[rows], y[rows], *first, *second) + kl / len(x)


def start() -> list[Tensor]:
    """Near the prior."""
    torch.manual_seed(1)
    layers = [
        (0.1 * std * torch.randn(shape), torch.full(shape, math.log(std)))
        for shape, std in zip(SHAPES, PRIOR_STDS, strict=True)
    ]
    return [tensor.requires_grad_() for layer in layers for tensor in layer]


def train(loss: Loss) -> tuple[list[Tensor], int]:
    parameters, steps = start(), 0
    optimizer = torch.optim.Adam(parameters, fused=True)
    objective(loss, slice(BATCH), parameters)  # the kernels load before the clock starts
    end = time.perf_counter() + SECONDS
    while (left := end - time.perf_counter()) > 0:
        optimizer.param_groups[0]["lr"] = RATE * left / SECONDS
        optimizer.zero_grad()
        objective(loss, torch.randint(len(x), (BATCH,)), parameters).backward()
        optimizer.step()
        steps += 1
    return parameters, steps


def gradient_variance(loss: Loss, parameters: list[Tensor]) -> Tensor:
    """Over batches and noise, summed over the parameters."""
    batches = torch.randint(len(x), (20, BATCH))
    gradients = [torch.autograd.grad(objective(loss, b, parameters), parameters) for b in batches]
    return sum(torch.stack(each).var(0).sum() for each in zip(*gradients, strict=True))


@torch.no_grad()
def judged(parameters: list[Tensor]) -> Tensor:
    """On all examples, by sampling."""
    return torch.stack([objective(sampled_loss, slice(None), parameters) for _ in range(2)]).mean()


def report(title: str, parameters: list[Tensor]) -> None:
    ours, theirs = (gradient_variance(loss, parameters) for loss in (expected_loss, sampled_loss))
    print(f"{title:42}{judged(parameters):13.3f}{ours / theirs:21.2f}")


print(f"{'':42}negative ELBO  gradient's variance*")
report("At the start", start())
for name, loss in ("Local reparameterisation", sampled_loss), ("widegauss", expected_loss):
    parameters, steps = train(loss)
    report(f"{name}, {steps} steps", parameters)
print("* With widegauss, over that with local reparameterisation.")
