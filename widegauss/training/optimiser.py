"""Adam, with a peak rate for each kind of parameter, and one cycle of the rate."""

import math

import torch
from torch import Tensor

from widegauss.nn.network import Network
from widegauss.training.objectives import Objective

_RISE = 0.15  # the share of the steps in which the rate rises
_OBJECTIVE_RATE = 0.01


def one_cycle(done: float) -> float:
    """The share of the peak rate once `done` of the steps are: a linear rise, a cosine fall."""
    if done < _RISE:
        return 0.04 + 0.96 * done / _RISE
    return 0.5 + 0.5 * math.cos(math.pi * min(1, (done - _RISE) / (1 - _RISE)))


class Optimiser:
    def __init__(
        self, net: Network, objective: Objective | None, lr: float, output_lr_factor: float
    ) -> None:
        output = list(net.head.output.parameters())
        rest = [p for p in net.parameters() if all(p is not other for other in output)]
        own = [] if objective is None else list(objective.parameters())
        groups = [(rest, lr), (output, lr * output_lr_factor), (own, _OBJECTIVE_RATE)]
        self.adam = torch.optim.Adam(
            [
                {"params": [p for p in group if p.requires_grad], "peak": peak}
                for group, peak in groups
            ],
            fused=net.device.type in ("cpu", "cuda"),
        )

    def descend(self, loss: Tensor, rate: float) -> None:
        """One step, at `rate` times the peak rates."""
        self.adam.zero_grad()
        loss.backward()
        for group in self.adam.param_groups:
            group["lr"] = rate * group["peak"]
        self.adam.step()
