"""Variational inference for a regression network, with predictive intervals and no sampling."""

import itertools
import math

import torch
from torch import Tensor, nn

import widegauss as wg


def make_data(rows: int) -> tuple[Tensor, Tensor]:
    x = 4 * torch.rand(rows, 1) - 2
    return x, torch.sin(2 * x) + 0.2 * torch.randn(rows, 1)


class Dense(nn.Module):
    """The posterior of one layer. Its prior is N(0, 4 / inputs) for weights and biases alike."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.prior_std = 2 / math.sqrt(inputs)
        self.mean = nn.Parameter(0.5 * self.prior_std * torch.randn(outputs, inputs + 1))
        self.log_std = nn.Parameter(torch.full_like(self.mean, math.log(0.05 * self.prior_std)))

    def moments(self) -> tuple[Tensor, ...]:
        std = self.log_std.exp()
        return self.mean[:, :-1], std[:, :-1], self.mean[:, -1], std[:, -1]

    def kl(self) -> Tensor:
        return wg.gaussian_kl(self.mean, self.log_std.exp(), 0.0, self.prior_std)


torch.manual_seed(0)
(x, y), (x_test, y_test) = make_data(4000), make_data(2000)
layers = [Dense(*sizes) for sizes in itertools.pairwise([1, 32, 32, 1])]
log_noise_var = nn.Parameter(torch.tensor(-2.0))
parameters = [*nn.ModuleList(layers).parameters(), log_noise_var]
optimizer = torch.optim.Adam(parameters, lr=0.02, betas=(0.9, 0.95))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)


def predict(x: Tensor) -> tuple[Tensor, Tensor]:
    return wg.deep_moments(x, [layer.moments() for layer in layers], "silu", "diagonal")


for _ in range(600):
    rows = torch.randint(len(x), (100,))
    nll = wg.expected_gaussian_nll(*predict(x[rows]), y[rows], log_noise_var.exp())
    loss = nll.mean() + sum(layer.kl() for layer in layers) / len(x)  # minus the ELBO, for each row
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    M, D = predict(x_test)
    half_width = 1.96 * (D + log_noise_var.exp()).sqrt()
    print(f"Test RMSE: {(M - y_test).square().mean().sqrt():.3f}, where the noise is 0.2")
    print(f"Coverage of the 95% intervals: {((M - y_test).abs() < half_width).float().mean():.3f}")
    for point in (-1.0, 0.0, 1.0):
        M, D = predict(torch.tensor([point]))
        half_width = 1.96 * (D + log_noise_var.exp()).sqrt()
        print(f"At x = {point}: {M.item():+.2f} +- {half_width.item():.2f}")
