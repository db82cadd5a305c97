"""One step of training. Nothing in it waits for a GPU."""

from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.nn.sampling.heads import one_vector_each
from widegauss.training.objectives import Objective
from widegauss.training.optimiser import Optimiser
from widegauss.training.parallel import Replicas
from widegauss.training.risks import RISKS

COVARIANCES = ("auto", "full", "diagonal")
_MOST_CLASSES_IN_FULL = 16  # past this, the full form costs much more and certifies no better


class Step:
    """Adam on `objective(risk, KL)`; with no objective, on the risk alone."""

    def __init__(
        self,
        net: nn.Module,
        objective: Objective | None,
        lr: float,
        output_lr_factor: float,
        points: int,
        covariance: str = "auto",
    ) -> None:
        self.replicas, self.objective = Replicas(net), objective
        self.network = self.replicas.network
        self.optimiser = Optimiser(self.network, objective, lr, output_lr_factor)
        self.risks = {name: risk(points) for name, risk in RISKS.items()}
        if checks.choice("covariance", covariance, COVARIANCES) == "auto":
            many = self.network.out_features > _MOST_CLASSES_IN_FULL
            covariance = "diagonal" if many else "full"
        self.covariance = covariance

    def __call__(
        self, x: Tensor, y: Tensor, risk: str, rate: float, weights: Tensor | None = None
    ) -> Tensor:
        """Steps on prepared inputs at `rate` times the peak rate. Returns the batch's 0-1 risk."""
        chosen = self.risks[risk]
        outputs = self.replicas.outputs(x, sampled=chosen.sampled, covariance=self.covariance)
        one_vector_each(outputs[0])
        losses, errors = chosen(outputs, y)
        if weights is not None:
            losses = losses * weights
        loss = losses.mean()
        error = loss.detach() if losses is errors else errors.detach().mean()
        if self.objective is not None:
            loss = chosen.with_kl(self.objective, loss, self.network.kl())
        self.optimiser.descend(loss, rate)
        return error
