"""One step of training: its outputs on one process or several, its loss, and Adam.

Nothing in it waits for a GPU.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.losses import ERROR, Loss
from widegauss.nn.network import as_network
from widegauss.nn.sampling.head import one_vector_each
from widegauss.training.objectives import Objective
from widegauss.training.optimiser import Optimiser
from widegauss.training.risks import RISKS

_RISE = 0.15  # the share of the steps in which the rate rises


def one_cycle(done: float) -> float:
    """The share of the peak rate after the share `done` of the steps: a rise, then a cosine."""
    if done < _RISE:
        return 0.04 + 0.96 * done / _RISE
    return 0.5 + 0.5 * math.cos(math.pi * min(1, (done - _RISE) / (1 - _RISE)))


class Replicas:
    """`net`, which may be wrapped in DistributedDataParallel. All go on to the same loss."""

    def __init__(self, net: nn.Module) -> None:
        self.network, self.ranks = as_network(net), Ranks.of_data(net)
        if self.ranks.group is not None and net.module is not self.network:
            raise TypeError("DistributedDataParallel must wrap a WideNet or a DeepNet")
        self.call: Any = self.network if self.ranks.group is None else net

    @contextmanager
    def _keeping_buffers(self) -> Iterator[None]:
        """The buffers are the prior, which is as large as the weights and never changes."""
        earlier, self.call.broadcast_buffers = self.call.broadcast_buffers, False
        try:
            yield
        finally:
            self.call.broadcast_buffers = earlier

    def _own_outputs(self, x: Tensor, options: dict[str, Any]) -> list[Tensor]:
        results = self.call(x, prepared=True, draws=1, **options)
        return [results] if isinstance(results, Tensor) else list(results)

    def outputs(self, x: Tensor, **options: Any) -> list[Tensor]:
        """Of prepared inputs, with the `options` of `Network.forward`."""
        if self.ranks.group is None:
            return self._own_outputs(x, options)
        rows = self.ranks.share(len(x))
        with self._keeping_buffers():
            own = self._own_outputs(x[rows.start : rows.stop], options)
        around = [rows.start, len(x) - rows.stop]
        padded = [nn.functional.pad(t, [0, 0] * (t.dim() - 1) + around) for t in own]
        # DistributedDataParallel averages gradients: right for the KL, which every process has,
        # and undone here for the risk, of which each has a part.
        return [self.ranks.sum(t, gain=self.ranks.size) for t in padded]


PRECISIONS = ("float32", "bfloat16")
COVARIANCES = ("auto", "full", "diagonal")
_MOST_CLASSES_IN_FULL = 16  # past this, the full form costs much more and certifies no better


def chosen_covariance(covariance: str, classes: int) -> str:
    if checks.choice("covariance", covariance, COVARIANCES) != "auto":
        return covariance
    return "diagonal" if classes > _MOST_CLASSES_IN_FULL else "full"


class TrainingStep:
    """Adam on `objective(risk, KL)`; with no objective, on the risk alone."""

    def __init__(
        self,
        net: nn.Module,
        objective: Objective | None,
        lr: float,
        output_lr_factor: float,
        points: int,
        covariance: str = "auto",
        bfloat16: bool = False,
        loss: Loss = ERROR,
    ) -> None:
        self.replicas, self.objective = Replicas(net), objective
        self.network = self.replicas.network
        # Processes that work together need the KL in their backward pass, which sums over them.
        is_alone = self.replicas.ranks.group is None and self.network.shards.group is None
        follows_kl = is_alone and objective is not None
        self.optimiser = Optimiser(self.network, objective, lr, output_lr_factor, follows_kl)
        self.risks = {name: risk(points, loss) for name, risk in RISKS.items()}
        self.covariance = chosen_covariance(covariance, self.network.out_features)
        if not loss.has_classes:  # a regression's loss reads only the variances
            self.covariance = "diagonal"
        self.bfloat16 = bfloat16

    def __call__(
        self, x: Tensor, y: Tensor, risk: str, rate: float, weights: Tensor | None = None
    ) -> Tensor:
        """Steps on prepared inputs at `rate` times the peak rate. Returns the batch's mean loss."""
        loss, error = self._loss(x, y, risk, weights)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.descend(rate)
        return error

    def _loss(
        self, x: Tensor, y: Tensor, risk: str, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What the step minimises, and the batch's mean loss."""
        chosen = self.risks[risk]
        with torch.autocast(x.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
            outputs = self.replicas.outputs(x, sampled=chosen.sampled, covariance=self.covariance)
        one_vector_each(outputs[0])
        losses, errors = chosen(outputs, y)
        if weights is not None:
            losses = losses * weights
        loss = losses.mean()
        error = loss.detach() if losses is errors else errors.detach().mean()
        if self.objective is not None:
            kl = self.optimiser.kl if self.optimiser.follows_kl else self.network.kl()
            loss = chosen.with_kl(self.objective, loss, kl)
        return loss, error
