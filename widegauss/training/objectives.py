"""PAC-Bayes bounds as training objectives, and the sampled surrogate of the paper's baselines."""

import math

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.precision import float64_device
from widegauss.ops.kl_inverse import invkl_objective

OBJECTIVES = ("invkl", "mcallester", "quadratic", "lambda", "linear")
_FLOOR = 1e-5


def confidence_cost(examples: int, delta: float, prior_choices: int) -> float:
    """What the bound adds to the KL: log(2 sqrt(m) K / delta)."""
    return math.log(2) + 0.5 * math.log(examples) + math.log(prior_choices) - math.log(delta)


def _as_tensor(value: Tensor | float, beside: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    device = beside.device if isinstance(beside, Tensor) else torch.device("cpu")
    dtype = torch.float64 if float64_device(device) == device else torch.float32
    return torch.full((), value, dtype=dtype, device=device)


class Objective(nn.Module):
    """Maps an empirical risk L and a KL to a bound. With pen = (KL + log(2 sqrt(m) K / delta)) / m:

    invkl       kl_inverse(L, pen), the tightest; mcallester where that is too near 1 to train on
    mcallester  L + sqrt(pen / 2)
    quadratic   (sqrt(L + pen / 2) + sqrt(pen / 2))^2
    lambda      (L + pen / lambda) / (1 - lambda / 2), with a parameter for lambda in (0, 1)
    linear      L + (KL + log(K / delta) + 1 / 8) / sqrt(m)
    """

    def __init__(
        self, name: str = "invkl", *, examples: int, delta: float = 0.025, prior_choices: int = 1
    ) -> None:
        super().__init__()
        self.name = checks.choice("objective", name, OBJECTIVES)
        self.examples = checks.integer("examples", examples)
        self.delta = checks.probability("delta", delta)
        self.prior_choices = checks.integer("prior_choices", prior_choices)
        if name == "lambda":
            self.logit = nn.Parameter(torch.zeros(()))

    @property
    def cost(self) -> float:
        return confidence_cost(self.examples, self.delta, self.prior_choices)

    def penalty(self, kl: Tensor) -> Tensor:
        return (kl + self.cost) / self.examples

    def forward(self, risk: Tensor | float, kl: Tensor | float) -> Tensor:
        risk, kl = _as_tensor(risk, beside=kl), _as_tensor(kl, beside=risk)
        if self.name == "invkl":
            return invkl_objective(risk, kl, self.cost, self.examples)
        penalty = self.penalty(kl)
        if self.name == "mcallester":
            return risk + (penalty / 2).sqrt()
        if self.name == "quadratic":
            return ((risk + penalty / 2).sqrt() + (penalty / 2).sqrt()).square()
        if self.name == "lambda":
            weight = self.logit.sigmoid()
            return (risk + penalty / weight) / (1 - weight / 2)
        cost = math.log(self.prior_choices) - math.log(self.delta) + 1 / 8
        return risk + (kl + cost) / math.sqrt(self.examples)

    def extra_repr(self) -> str:
        return f"{self.name!r}, examples={self.examples}, delta={self.delta}"


def surrogate_loss(outputs: Tensor, target: Tensor) -> Tensor:
    """The bounded cross-entropy of the paper's baselines.

    Args:
        outputs: sampled logits, [rows, q].
        target: integer labels, [rows].

    Returns:
        [rows]. For two classes it is the cross-entropy over log 2. For more, probabilities are
        floored at 1e-5, and it is over log 1e5.
    """
    loss = nn.functional.cross_entropy(outputs, target, reduction="none")
    if outputs.shape[1] == 2:
        return loss / math.log(2)
    return (loss / -math.log(_FLOOR)).clamp(max=1)
