"""Variational inference for a small convolutional network on 8 x 8 digits, with no sampling.

It ends by drawing real networks, to show what treating units as independent costs.
`python examples/bayesian_convnet.py max` pools by maxima in place of averages.
"""

import math
import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import widegauss as wg

MODE = sys.argv[1] if len(sys.argv) > 1 else "avg"
torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 4 - 1
labels = torch.tensor(digits.target)[order]
x, y, x_test, y_test = images[:1400], labels[:1400], images[1400:], labels[1400:]

shapes = [(8, 1, 3, 3), (16, 8, 3, 3), (10, 16 * 4 * 4)]
prior_stds = [math.sqrt(2 / math.prod(shape[1:])) for shape in shapes]
means = [nn.Parameter(s * torch.randn(shape)) for s, shape in zip(prior_stds, shapes, strict=True)]
log_stds = [nn.Parameter(torch.full(shape, -4.0)) for shape in shapes]
optimizer = torch.optim.Adam([*means, *log_stds], lr=0.02)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    stds = [log_std.exp() for log_std in log_stds]
    mean, var = wg.conv_moments(x, 0.0, means[0], stds[0], padding=1)
    mean, var = wg.activation_moments(mean, var, central=True)
    mean, var = wg.pool_moments(mean, var, 2, MODE)
    mean, var = wg.conv_moments(mean, var, means[1], stds[1], padding=1)
    return wg.output_moments(mean.flatten(1), var.flatten(1), means[2], stds[2])


def one_real_network(x: Tensor) -> Tensor:
    weights = [torch.normal(mean, s.exp()) for mean, s in zip(means, log_stds, strict=True)]
    pool = functional.avg_pool2d if MODE == "avg" else functional.max_pool2d
    hidden = pool(functional.conv2d(x, weights[0], padding=1).relu(), 2)
    return functional.conv2d(hidden, weights[1], padding=1).relu().flatten(1) @ weights[2].T


for _ in range(300):
    rows = torch.randint(len(x), (100,))
    kl = sum(
        wg.gaussian_kl(mean, log_std.exp(), 0.0, prior_std)
        for mean, log_std, prior_std in zip(means, log_stds, prior_stds, strict=True)
    )
    loss = wg.expected_cross_entropy(*moments(x[rows]), y[rows]).mean() + kl / len(x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def compare_with_draws(title: str) -> None:
    M, Q = moments(x_test)
    draws = torch.stack([one_real_network(x_test) for _ in range(400)])
    share = Q.diagonal(dim1=1, dim2=2) / draws.var(0)
    low, median, high = share.quantile(torch.tensor([0.05, 0.5, 0.95]))
    predicted, real = wg.error_probability(M, Q, y_test), (draws.argmax(2) != y_test).float()
    print(f"{title}:")
    print(f"  Test error: {real.mean():.3f}, predicted {predicted.mean():.3f}")
    print(f"  Predicted over real variance: {median:.2f} ({low:.2f} to {high:.2f} for 90%)")


compare_with_draws("As trained")
log_stds[2] = nn.Parameter(torch.full_like(log_stds[2], -20.0))
compare_with_draws("With noise in the convolutions alone")
