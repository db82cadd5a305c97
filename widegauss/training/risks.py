"""What a step of training minimises for each row. A new risk is a class and a line of `RISKS`."""

from dataclasses import dataclass

from torch import Tensor

from widegauss import ops
from widegauss.training.objectives import Objective, surrogate_loss


@dataclass(frozen=True)
class Risk:
    """`points` are those of the lattice, for a risk that integrates over N(M, Q)."""

    points: int
    sampled = False  # whether it takes a draw of the outputs, in place of M and Q

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, its loss and its 0-1 error."""
        raise NotImplementedError

    def with_kl(self, objective: Objective, loss: Tensor, kl: Tensor) -> Tensor:
        total: Tensor = objective(loss, kl)
        return total


class GaussianRisk(Risk):
    """The 0-1 loss of N(M, Q)."""

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        M, Q = outputs
        error = ops.error_probability(M, Q, y, points=self.points)
        return error, error


class SurrogateRisk(Risk):
    """The cross-entropy of one draw."""

    sampled = True

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        (drawn,) = outputs
        return surrogate_loss(drawn, y), (drawn.argmax(1) != y).float()


class LogRisk(Risk):
    """-log P(correct), which gives no class up. It bounds nothing, so the penalty is just added."""

    weight = 0.4  # near a trained network, it has about 2.5 times the 0-1 risk's gradient

    def __call__(self, outputs: list[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        M, Q = outputs
        log_correct = ops.log_correct_probability(M, Q, y, points=self.points)
        # A blank input has no variance, so it is wrong for certain and has no gradient.
        return -self.weight * log_correct.clamp(min=-1e30), -log_correct.detach().expm1()

    def with_kl(self, objective: Objective, loss: Tensor, kl: Tensor) -> Tensor:
        return loss + objective.penalty(kl)


RISKS: dict[str, type[Risk]] = {
    "gaussian": GaussianRisk,
    "surrogate": SurrogateRisk,
    "log": LogRisk,
}
