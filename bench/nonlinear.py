"""Small formulas that a linearisation gets wrong: by jumps, rivals, saturation or heavy tails."""

import torch
from torch import Tensor, nn
from torch.nn import functional

EXAMPLES, INPUTS = 6, 4


def _rolled(x: Tensor) -> Tensor:
    return x.roll(1, 1)


def _in_a_buffer(x: Tensor, W: Tensor) -> Tensor:
    """Vmap cannot run this, so its draws go one at a time."""
    filled = torch.zeros(x.shape, device=x.device)
    filled[:] = x.abs().sqrt()
    return filled @ W[:INPUTS, :2]


# Each has the input's deviation, and a function of the input [B, 4] and of a random matrix [8, 8].
FORMULAS = {
    "heading": (2.5, lambda x, W: (355 + x) % 360),
    "angle": (0.3, lambda x, W: torch.atan2(x[:, :2], x[:, 2:])),
    "cut": (1.0, lambda x, W: torch.atan2(0.05 * x[:, :1] + 0.1, -2 - x[:, 1:2].tanh())),
    "rival": (0.5, lambda x, W: torch.maximum(0.05 * x[:, :1], 3 * x[:, 1:2].tanh() - 2.5)),
    "largest": (0.5, lambda x, W: (x @ W[:4]).amax(1, keepdim=True)),
    "sorted": (0.4, lambda x, W: x.sort(1).values),
    "median": (0.6, lambda x, W: (x @ W[:4, :5]).median(1, keepdim=True).values),
    "rounded": (0.4, lambda x, W: x.round()),
    "sawtooth": (0.3, lambda x, W: x - x.floor()),
    "steps": (1.0, lambda x, W: (x > 0).float() @ W[:4, :3]),
    "switch": (0.5, lambda x, W: torch.where(x > 1, x + 5, 0.3 * x)),
    "shrink": (0.7, lambda x, W: functional.hardshrink(x, 1.0)),
    "relu_tail": (1.0, lambda x, W: (0.3 * x - 0.8).relu()),
    "relu_of_relu": (0.8, lambda x, W: ((x @ W[:4]).relu() @ W[:, :2] / 3 + 1).relu()),
    "absolute": (0.5, lambda x, W: (x - _rolled(x)).abs()),
    "radial_basis": (0.2, lambda x, W: (-torch.cdist(x, W[:, :4]).square()).exp() @ W[:, 4:6]),
    "bump": (0.4, lambda x, W: (-x.square().sum(1, keepdim=True)).exp()),
    "lognormal": (0.9, lambda x, W: x.exp()),
    "cosh": (0.7, lambda x, W: x.cosh()),
    "cubic": (0.8, lambda x, W: x**3 - 2 * x),
    "quartic": (0.5, lambda x, W: x.square().square()),
    "product": (0.7, lambda x, W: x.prod(1, keepdim=True)),
    "rosenbrock": (0.3, lambda x, W: 100 * (_rolled(x) - x**2) ** 2 + (1 - x) ** 2),
    "softmax": (0.5, lambda x, W: (2 * x).softmax(1)),
    "log_sum_exp": (1.0, lambda x, W: (3 * x).logsumexp(1, keepdim=True)),
    "entropy": (0.6, lambda x, W: -(x.softmax(1) * x.log_softmax(1)).sum(1, keepdim=True)),
    "saturated": (0.4, lambda x, W: (2 * x + 2).sigmoid()),
    "direction": (0.5, lambda x, W: functional.normalize(x, dim=1)),
    "layer_norm": (0.3, lambda x, W: functional.layer_norm(x[:, :3], [3])),
    "distance": (0.8, lambda x, W: x.norm(dim=1, keepdim=True)),
    "ratio": (0.4, lambda x, W: x / (0.3 + _rolled(x).square())),
    "logarithm": (0.5, lambda x, W: (x.square() + 0.01).log()),
    "waves": (0.5, lambda x, W: (5 * x).sin() * (3 * _rolled(x)).cos()),
    "gate": (0.7, lambda x, W: x * (4 * x).tanh() * _rolled(x).sigmoid()),
    "log_density": (0.3, lambda x, W: torch.distributions.Normal(x, x.exp()).log_prob(_rolled(x))),
    "small_and_large": (0.4, lambda x, W: torch.cat([1e4 * x, 1e-3 * (3 * x).sin() ** 2], 1)),
    "in_a_buffer": (0.5, _in_a_buffer),
}


def _relu_variance(mean: Tensor, std: float) -> Tensor:
    z = mean.double() / std
    above, density = torch.special.ndtr(z), (-z.square() / 2).exp() / (2 * torch.pi) ** 0.5
    return std**2 * ((z.square() + 1) * above + z * density - (z * above + density).square())


# The true variances, where events are too rare for draws to give them.
EXACT = {"relu_tail": lambda x: _relu_variance(0.3 * x - 0.8, 0.3)}


class _Formula(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("matrix", torch.randn(8, 8))

    def forward(self, x: Tensor) -> Tensor:
        return FORMULAS[self.name][1](x, self.matrix)


def case(name: str, seed: int, device: str) -> tuple[nn.Module, Tensor, float]:
    """The model, its input, and that input's deviation."""
    torch.manual_seed(seed)
    return _Formula(name).to(device), torch.randn(EXAMPLES, INPUTS).to(device), FORMULAS[name][0]
