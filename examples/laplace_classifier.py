"""A plain classifier of 8 x 8 digits gets a diagonal Laplace posterior, and four ways to predict.

Each way picks its own prior on validation images. They are then compared on clean test images, and
on rotated ones, where a good predictor is unsure.
"""

import time

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap
from torch.nn import functional
from torchvision.transforms.functional import InterpolationMode, rotate

import widegauss as wg

Tensors = dict[str, Tensor]

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
x, x_valid, x_test = images.split([900, 300, 597])
y, y_valid, y_test = torch.tensor(digits.target)[order].split([900, 300, 597])

model = nn.Sequential(
    *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(256, 10)),
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(600):
    rows = torch.randint(len(x), (64,))
    optimizer.zero_grad()
    functional.cross_entropy(model(x[rows]), y[rows]).backward()
    optimizer.step()
weights = dict(model.eval().requires_grad_(False).named_parameters())


def jacobians(x: Tensor) -> Tensors:
    """Of the logits by each parameter, as [examples, classes, the parameter's size]."""
    by_example = vmap(jacrev(lambda w, image: functional_call(model, w, image[None])[0]), (None, 0))
    return {name: J.flatten(2) for name, J in by_example(weights, x).items()}


# The diagonal of the Fisher information, summed over the training images.
p = model(x).softmax(1)[..., None]
fisher = {
    name: (p * (J - (p * J).sum(1, keepdim=True)).square()).sum((0, 1)).view_as(weights[name])
    for name, J in jacobians(x).items()
}


def posterior_stds(prior_precision: float) -> Tensors:
    return {name: (information + prior_precision).rsqrt() for name, information in fisher.items()}


def plain(x: Tensor, stds: Tensors) -> Tensor:
    return model(x).softmax(1)


def propagated(x: Tensor, stds: Tensors) -> Tensor:
    return wg.class_probabilities(*wg.propagate(model, x, stds), link="softmax")


def linearised(x: Tensor, stds: Tensors) -> Tensor:
    scaled = (J * stds[name].flatten() for name, J in jacobians(x).items())
    return wg.class_probabilities(model(x), sum(J @ J.mT for J in scaled), link="softmax")


def sampled(x: Tensor, stds: Tensors) -> Tensor:
    draws = ({name: torch.normal(w, stds[name]) for name, w in weights.items()} for _ in range(100))
    return torch.stack([functional_call(model, draw, x).softmax(1) for draw in draws]).mean(0)


def log_loss(p: Tensor, y: Tensor) -> float:
    return float(functional.nll_loss(p.log(), y))


def calibration_error(p: Tensor, y: Tensor) -> float:
    """The mean gap between confidence and accuracy, in ten bins of confidence."""
    confidence, guess = p.max(1)
    bins = (10 * confidence).long().clamp(max=9)
    return float(bins.bincount(confidence - (guess == y).float()).abs().sum() / len(y))


x_rotated = rotate(x_test, 30, InterpolationMode.BILINEAR)
print(f"{'':10} prior precision, log loss and ECE, the same when rotated, seconds")
for predict in plain, propagated, linearised, sampled:
    precisions = [torch.inf] if predict is plain else [10, 30, 100, 300, 1000]
    best = min(precisions, key=lambda t: log_loss(predict(x_valid, posterior_stds(t)), y_valid))
    start = time.perf_counter()
    clean = predict(x_test, posterior_stds(best))
    seconds = time.perf_counter() - start
    rotated = predict(x_rotated, posterior_stds(best))
    scores = [score(p, y_test) for p in (clean, rotated) for score in (log_loss, calibration_error)]
    print(f"{predict.__name__:10} {best:6}", *(f"{value:7.3f}" for value in (*scores, seconds)))
    if predict is propagated:
        check = wg.diagnostics.moment_error(model, x_test[:16], posterior_stds(best), seed=0)
print(f"Error of Q against real draws: {check.covariance:.3f}, with a floor of {check.floor:.3f}")
