"""What a step of training minimises for each row. A new risk is a class and a line of `RISKS`."""

from dataclasses import dataclass

from torch import Tensor

from widegauss.losses import Loss
from widegauss.training.objectives import Objective, surrogate_loss


@dataclass(frozen=True)
class Risk:
    """`points` are those of the lattice, for a risk that integrates over N(M, Q)."""

    points: int
    loss: Loss
    sampled = False  # whether it takes a draw of the outputs, in place of M and Q

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, what is minimised, and the loss as a share of its largest value."""
        raise NotImplementedError

    def with_kl(self, objective: Objective, loss: Tensor, kl: Tensor) -> Tensor:
        total: Tensor = objective(loss, kl)
        return total


class GaussianRisk(Risk):
    """The loss itself, for outputs N(M, Q)."""

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        M, Q = outputs
        error = self.loss.expected(M, Q, y, self.points)
        return error, error


class SurrogateRisk(Risk):
    """The cross-entropy of one draw."""

    sampled = True

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        (drawn,) = outputs
        return surrogate_loss(drawn, y), (drawn.argmax(1) != y).float()


class LogRisk(Risk):
    """A stand-in such as -log P(correct). It bounds nothing, so the penalty is just added."""

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        M, Q = outputs
        return self.loss.smooth(M, Q, y, self.points)

    def with_kl(self, objective: Objective, loss: Tensor, kl: Tensor) -> Tensor:
        return loss + objective.penalty(kl)


RISKS: dict[str, type[Risk]] = {
    "gaussian": GaussianRisk,
    "surrogate": SurrogateRisk,
    "log": LogRisk,
}
