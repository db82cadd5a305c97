"""Adam on a network's parameters, which finds the KL and its gradient as it goes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from widegauss._utils.precision import widened
from widegauss.formulas.adam import KlRole
from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.network import Network
from widegauss.ops.adam import adam
from widegauss.training.objectives import Objective

_OBJECTIVE_RATE = 0.01


@dataclass
class _Trained:
    """A parameter, and Adam's averages of its gradient and of that one's square."""

    value: Tensor
    peak_rate: float
    role: KlRole
    owner: Gaussian | None
    steps: int = 0

    def __post_init__(self) -> None:
        self.average, self.square = torch.zeros_like(self.value), torch.zeros_like(self.value)


def _gradient(leaf: Tensor) -> Tensor:
    """Zero if the loss did not use it."""
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


class Optimiser:
    """With `follows_kl`, the loss takes the KL from `kl`, and `descend` adds its gradient."""

    def __init__(
        self,
        net: Network,
        objective: Objective | None,
        lr: float,
        output_lr_factor: float,
        follows_kl: bool,
    ) -> None:
        output = list(net.head.output.parameters())
        rest = [p for p in net.parameters() if all(p is not other for other in output)]
        own = [] if objective is None else list(objective.parameters())
        roles = {}
        for tensor in gaussians(net) if follows_kl else ():
            roles[id(tensor.mean)] = KlRole.MEAN, tensor
            roles[id(tensor.log_std_ratio)] = KlRole.LOG_STD_RATIO, tensor
        self.trained = [
            _Trained(p, peak, *roles.get(id(p), (KlRole.NONE, None)))
            for group, peak in [(rest, lr), (output, lr * output_lr_factor), (own, _OBJECTIVE_RATE)]
            for p in group
            if p.requires_grad
        ]
        self.net, self.follows_kl = net, follows_kl
        self.kl = torch.zeros((), dtype=widened(net.dtype), device=net.device, requires_grad=True)
        self.measure_kl()

    @torch.no_grad()
    def measure_kl(self) -> None:
        """Sets `kl` afresh. Each step only adds its change, whose rounding errors build up."""
        if self.follows_kl:
            self.kl.copy_(self.net.kl())

    def zero_grad(self) -> None:
        self.kl.grad = None
        for each in self.trained:
            each.value.grad = None

    @torch.no_grad()
    def descend(self, rate: float) -> None:
        """One step down the gradients, at `rate` times the peak rates."""
        moved = [t for t in self.trained if t.value.grad is not None or t.role != KlRole.NONE]
        owners = [t.owner for t in moved if t.owner is not None and t.role == KlRole.MEAN]
        for each in moved:
            each.steps += 1
        self.kl += adam(
            _gradient(self.kl),
            [t.value for t in moved],
            [_gradient(t.value) for t in moved],
            [t.average for t in moved],
            [t.square for t in moved],
            [owner.prior_mean for owner in owners],
            [owner.prior_std for owner in owners],
            [int(t.role) for t in moved],
            [t.steps for t in moved],
            [rate * t.peak_rate for t in moved],
        )
        torch.autograd.graph.increment_version([t.value for t in moved])

    def state(self) -> dict[str, Tensor]:
        """Named as in the state of `torch.optim.Adam`: INDEX/KEY."""
        return {
            f"{index}/{key}": value
            for index, t in enumerate(self.trained)
            if t.steps
            for key, value in {
                "step": torch.tensor(float(t.steps), device="cpu"),
                "exp_avg": t.average,
                "exp_avg_sq": t.square,
            }.items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for index, t in enumerate(self.trained):
            if f"{index}/step" in state:
                t.steps = int(state[f"{index}/step"])
                t.average.copy_(state[f"{index}/exp_avg"])
                t.square.copy_(state[f"{index}/exp_avg_sq"])
