"""The bounded losses that a certificate can be about. A new one is a subclass of `Loss`.

A certificate counts each loss as a share of its largest value, `high`, so that the theorems for
[0, 1] apply. Where rounding could decide a loss, the larger one counts.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from widegauss import ops
from widegauss._utils import checks
from widegauss._utils.text import percent, significant
from widegauss.data.tensors import REAL_OR_LABELS, UNKNOWN, Real, Targets, as_tensor
from widegauss.ops.class_probabilities import class_probabilities

__all__ = ["Bounded", "Cost", "Outside", "TopK"]

_UP = 1 + 2**-36  # covers the rounding of a share, and of a long sum of shares in float64
_LOG_WEIGHT = 0.4  # near a trained network, -log P(correct) has about 2.5 times the error's slope
_FEW_CLASSES = 16  # `fit` picks its lattice for so many


class Loss:
    """Outputs are [rows, draws, q]. `slack` is how far rounding may have moved a difference."""

    high: float = 1.0
    has_classes: ClassVar[bool] = True  # it takes labels, and an output for each class
    trainable: ClassVar[bool] = False  # it has `expected` and `smooth`

    def targets(self, outputs: int) -> Targets:
        """What `y` must hold for a model with so many outputs. Raises if they do not suit."""
        if outputs < 2:
            raise ValueError(
                "net has one output, but a classifier needs one for each class; for a regression, "
                "pass loss=widegauss.losses.Outside(tolerance)"
            )
        return outputs

    def is_binary(self, outputs: int) -> bool:
        """Whether it can only be 0 or `high`, whatever the data."""
        return True

    def values(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        """[rows, draws], from 0 to `high`."""
        raise NotImplementedError

    def promise(self, bound: float) -> str:
        """The words between "this network" and "new examples"."""
        raise NotImplementedError

    def expected(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> Tensor:
        """[rows]: the mean share for outputs N(M, Q)."""
        raise NotImplementedError

    def smooth(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> tuple[Tensor, Tensor]:
        """An unbounded stand-in that gives no row up, and `expected` with no gradient."""
        raise NotImplementedError

    def shares(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        """`values` over `high`. A class that the network lacks has the largest loss."""
        y = y.to(outputs.device)
        values = self.values(outputs, y.clamp(min=0) if self.has_classes else y, slack)
        if values.is_floating_point():
            values = (values.double() / self.high * _UP).clamp(max=1)
        return values.masked_fill((y == UNKNOWN)[:, None], 1) if self.has_classes else values

    def spec(self) -> dict[str, Any]:
        """What a certificate stores of it."""
        this: Any = self  # a dataclass
        settings = {each.name: getattr(self, each.name) for each in fields(this) if each.compare}
        return {"kind": type(self).__name__, "high": self.high, **settings}

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> "Loss":
        """The inverse of `spec`, but for the function of a `Bounded`."""
        kinds: dict[str, Any] = {kind.__name__: kind for kind in Loss.__subclasses__()}
        kind = kinds[checks.choice("the loss", spec.get("kind", "Error"), kinds)]
        loss: Loss = kind(*(spec.get(f.name) if f.compare else _missing for f in fields(kind)))
        if loss.spec() != spec:
            raise ValueError(f"{spec} describes no loss")
        return loss


def _missing(outputs: Tensor, y: Tensor) -> Tensor:
    raise ValueError("a certificate holds no code: pass its Bounded loss again as loss=")


def _at_labels(outputs: Tensor, y: Tensor) -> Tensor:
    return y[:, None, None].expand(-1, outputs.shape[1], 1)


@dataclass(frozen=True)
class Error(Loss):
    """The default: 1 unless the label's output is the largest."""

    trainable = True

    def values(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        own = _at_labels(outputs, y)
        lead = outputs.gather(2, own)[..., 0] - outputs.scatter(2, own, -torch.inf).amax(2)
        return ~(lead > slack)

    def promise(self, bound: float) -> str:
        return f"errs on at most {percent(bound)} of"

    def expected(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> Tensor:
        return ops.error_probability(M, Q, y, points=points)

    def smooth(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> tuple[Tensor, Tensor]:
        log_correct = ops.log_correct_probability(M, Q, y, points=points)
        # A blank input has no variance, so it is wrong for certain and has no gradient.
        return -_LOG_WEIGHT * log_correct.clamp(min=-1e30), -log_correct.detach().expm1()

    def spec(self) -> dict[str, Any]:
        return {}


ERROR = Error()


@dataclass(frozen=True)
class TopK(Loss):
    """1 unless the label is among the `k` largest outputs."""

    k: int

    def __post_init__(self) -> None:
        vars(self)["k"] = checks.integer("k", self.k)

    def values(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        beaten = outputs.gather(2, _at_labels(outputs, y)) - outputs > slack[..., None]
        return outputs.shape[2] - beaten.sum(2) > self.k

    def promise(self, bound: float) -> str:
        return f"leaves the true class out of its top {self.k} on at most {percent(bound)} of"


@dataclass(frozen=True)
class Cost(Loss):
    """`matrix[label, predicted]`, which is zero or more. The bound is in the matrix's units."""

    matrix: Any
    trainable = True

    def __post_init__(self) -> None:
        costs = as_tensor("matrix", self.matrix).to("cpu", torch.float64)
        if costs.dim() != 2 or not 2 <= len(costs) == costs.shape[1]:
            raise ValueError(
                f"matrix has shape {tuple(costs.shape)}, but must have a row for each label and a "
                "column for each predicted class"
            )
        if not ((costs >= 0) & costs.isfinite()).all() or not costs.any():
            raise ValueError("the costs in matrix must be finite, zero or more, and not all zero")
        vars(self).update(matrix=costs.tolist(), high=float(costs.max()), _costs=costs)

    def _of(self, y: Tensor) -> Tensor:
        """[rows, q]"""
        costs = vars(self)["_costs"] = vars(self)["_costs"].to(y.device)
        return costs[y]

    def targets(self, outputs: int) -> Targets:
        if outputs != len(self.matrix):
            raise ValueError(f"matrix is for {len(self.matrix)} classes, but there are {outputs}")
        return outputs

    def is_binary(self, outputs: int) -> bool:
        return all(cost in (0, self.high) for row in self.matrix for cost in row)

    def values(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        beaten = outputs.amax(2, keepdim=True) - outputs > slack[..., None]
        return self._of(y)[:, None].masked_fill(beaten, 0).amax(2)

    def promise(self, bound: float) -> str:
        return f"has a mean cost of at most {significant(bound)}, in the cost matrix's units, on"

    def expected(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> Tensor:
        picked = class_probabilities(M, Q, points=points if M.shape[1] <= _FEW_CLASSES else None)
        return (picked * self._of(y).to(M.dtype)).sum(1) / self.high

    def smooth(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> tuple[Tensor, Tensor]:
        of_a_miss = self._of(y).scatter(1, y[:, None], 0.0).sum(1) / (M.shape[1] - 1) / self.high
        stand_in = ERROR.smooth(M, Q, y, points)[0] * of_a_miss.to(M.dtype)
        return stand_in, self.expected(M.detach(), Q.detach(), y, points)


@dataclass(frozen=True)
class Outside(Loss):
    """For a regression: the share of a row's outputs that are `tolerance` or more from `y`."""

    tolerance: float
    has_classes, trainable = False, True

    def __post_init__(self) -> None:
        vars(self)["tolerance"] = checks.positive("tolerance", self.tolerance)

    def targets(self, outputs: int) -> Targets:
        return Real(outputs)

    def is_binary(self, outputs: int) -> bool:
        return outputs == 1

    def values(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        distances = (outputs.double() - y.reshape(len(y), 1, -1)).abs() * _UP + slack[..., None]
        return (~(distances < self.tolerance)).double().mean(2)

    def promise(self, bound: float) -> str:
        return f"is off by {self.tolerance} or more in at most {percent(bound)} of its outputs on"

    def _scaled(self, M: Tensor, Q: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each output's residual and variance, in units of the tolerance."""
        variance = Q if Q.dim() == 2 else Q.diagonal(0, 1, 2)
        return (M - y.reshape(M.shape)).to(M.dtype) / self.tolerance, variance / self.tolerance**2

    def expected(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> Tensor:
        residual, variance = self._scaled(M, Q, y)
        sides = torch.stack([residual - 1, -residual - 1]) * (variance + 1e-12).rsqrt()
        return torch.special.ndtr(sides).sum(0).mean(1)

    def smooth(self, M: Tensor, Q: Tensor, y: Tensor, points: int) -> tuple[Tensor, Tensor]:
        residual, variance = self._scaled(M, Q, y)
        distance = (1 + residual.square() + variance).sqrt().mean(1)  # an outlier's pull is bounded
        return distance, self.expected(M.detach(), Q.detach(), y, points)


@dataclass(frozen=True)
class Bounded(Loss):
    """`function(outputs [rows, q], y)`, which gives each row a loss from 0 to `high`.

    `y` comes as labels if it holds integers, and otherwise in the outputs' dtype. A certificate
    holds the `name` and no code, so `verify` takes the loss again.
    """

    function: Callable[[Tensor, Tensor], Tensor] = field(compare=False)
    name: str
    high: float = 1.0
    has_classes = False

    def __post_init__(self) -> None:
        if not callable(self.function) or not isinstance(self.name, str) or not self.name:
            raise TypeError("Bounded takes a function of (outputs, y), and then its name")
        vars(self)["high"] = checks.positive("high", self.high)

    def targets(self, outputs: int) -> Targets:
        return REAL_OR_LABELS

    def is_binary(self, outputs: int) -> bool:
        return False

    def _checked(self, outputs: Tensor, y: Tensor) -> Tensor:
        values = self.function(outputs.clone(), y.clone())
        if not isinstance(values, Tensor) or values.shape not in ((len(y),), (len(y), 1)):
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"the loss {self.name!r} gives {found} for outputs {tuple(outputs.shape)} and y "
                f"{tuple(y.shape)}, but must give a tensor with one value for each row"
            )
        highest = max(self.high, float(values.new_tensor(self.high)))  # as its dtype rounds it
        values = values.double().flatten()
        if (beyond := ~((values >= 0) & (values <= highest))).any():
            raise ValueError(
                f"the loss {self.name!r} gave {float(values[beyond][0])}, but was declared to lie "
                f"from 0 to {self.high}"
            )
        return values

    def values(self, outputs: Tensor, y: Tensor, slack: Tensor) -> Tensor:
        rows, draws, q = outputs.shape
        if not y.is_floating_point() and not 0 <= y.min() <= y.max() < max(q, 2):
            raise ValueError(f"y holds integers that are no labels of {q} outputs: pass floats")
        y = y.to(outputs.dtype) if y.is_floating_point() else y
        outputs, y = outputs.flatten(0, 1), y.repeat_interleave(draws, 0)
        values, probed = self._checked(outputs, y), slice(min(len(y), 8))
        alone = [self._checked(outputs[[i, i]], y[[i, i]])[0] for i in range(probed.stop)]
        if not torch.allclose(torch.stack(alone), values[probed], atol=1e-4 * self.high):
            raise ValueError(f"the loss {self.name!r} depends on the rest of its batch, or chance")
        return values.reshape(rows, draws).masked_fill(slack == math.inf, self.high)

    def promise(self, bound: float) -> str:
        return f"has a mean loss {self.name!r} of at most {significant(bound)} on"


def as_loss(loss: Loss | None) -> Loss:
    if not isinstance(loss, Loss | None):
        raise TypeError(
            f"loss is {loss!r}, but must be one of widegauss.losses; for a function of your own, "
            "use Bounded(function, name, high)"
        )
    return ERROR if loss is None else loss
