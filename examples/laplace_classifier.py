"""laplace-torch fits a Kronecker posterior on all the weights of a classifier of 8 x 8 digits.

`propagate` picks the prior on validation images. Its prediction is then compared with the
library's own at that prior, on clean test images, and on rotated ones, where a good predictor is
unsure. It needs `pip install "widegauss[laplace]"`.
"""

import time

import torch
from laplace import Laplace
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import InterpolationMode, rotate

import widegauss as wg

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

posterior = Laplace(model.eval(), "classification", "all", "kron")
posterior.fit(DataLoader(TensorDataset(x, y), batch_size=100))


@torch.no_grad()
def plain(x: Tensor) -> Tensor:
    return model(x).softmax(1)


@torch.no_grad()
def propagate(x: Tensor) -> Tensor:
    return wg.class_probabilities(*wg.propagate(model, x, posterior=posterior), link="softmax")


def laplace_probit(x: Tensor) -> Tensor:
    """The library's default."""
    return torch.cat([posterior(part) for part in x.split(25)])


def laplace_sampled(x: Tensor) -> Tensor:
    """It samples the Gaussian that `propagate` integrates."""
    return torch.cat([posterior(part, link_approx="mc", n_samples=1000) for part in x.split(25)])


def log_loss(p: Tensor, y: Tensor) -> float:
    return float(functional.nll_loss(p.log(), y))


def validation_loss(prior_precision: float) -> float:
    posterior.prior_precision = prior_precision
    return log_loss(propagate(x_valid), y_valid)


best = min([1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0], key=validation_loss)
posterior.prior_precision = best
x_rotated = rotate(x_test, 30, InterpolationMode.BILINEAR)
print(f"Prior precision {best:g}. Log loss on clean and on rotated digits, and seconds:")
for predict in plain, propagate, laplace_probit, laplace_sampled:
    start = time.perf_counter()
    clean = predict(x_test)
    seconds = time.perf_counter() - start
    losses = log_loss(clean, y_test), log_loss(predict(x_rotated), y_test)
    print(f"{predict.__name__:16}", *(f"{value:7.3f}" for value in (*losses, seconds)))
