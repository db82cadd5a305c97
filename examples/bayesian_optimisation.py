"""Thompson sampling finds the least value of Branin's function, with a network as the surrogate.

Each round fits the network and its Laplace posterior, draws one function from the joint covariance
at some candidates, and evaluates the candidate where that function is least. It needs
`pip install "widegauss[laplace]"`.
"""

import math

import torch
from laplace import Laplace
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import widegauss as wg


def branin(x: Tensor) -> Tensor:
    """On [-1, 1] x [-1, 1]. Its least value is 0.398."""
    a, b = 7.5 * x[:, :1] + 2.5, 7.5 * x[:, 1:] + 7.5
    valley = b - 5.1 / (4 * math.pi**2) * a**2 + 5 / math.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10


def random_points(count: int) -> Tensor:
    return 2 * torch.rand(count, 2) - 1


torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-5)
x = random_points(8)
y = branin(x)

for _ in range(30):
    target = (y.sqrt() - y.sqrt().mean()) / y.sqrt().std()
    for _ in range(150):
        optimizer.zero_grad()
        (model(x) - target).square().mean().backward()
        optimizer.step()
    posterior = Laplace(model, "regression", "all", "full", sigma_noise=0.02, prior_precision=1.0)
    posterior.fit(DataLoader(TensorDataset(x, target), batch_size=len(x)))

    candidates = random_points(600)
    with torch.no_grad():
        M, Q = wg.propagate(model, candidates, posterior=posterior, joint=True)
    Q += 1e-8 * torch.eye(len(Q))  # there are more candidates than weights, so Q is singular
    drawn = torch.distributions.MultivariateNormal(M.flatten(), Q).sample()
    x = torch.cat([x, candidates[drawn.argmin(), None]])
    y = branin(x)

by_chance = torch.stack([branin(random_points(len(x))).min() for _ in range(1001)]).median()
print(f"Least of {len(x)} values: {y.min():.3f}")
print(f"The median for random search: {by_chance:.3f}")
