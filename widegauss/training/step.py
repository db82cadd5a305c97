"""One step of training. Nothing in it waits for a GPU."""

import torch
from torch import Tensor, nn

from widegauss import ops
from widegauss._utils.ranks import Ranks
from widegauss.nn.network import as_network
from widegauss.training.objectives import Objective, surrogate_loss

RISKS = ("gaussian", "surrogate", "log")
# Near a trained network, -log P(correct) has about 2.5 times the 0-1 risk's gradient.
_LOG_WEIGHT = 0.4


class Step:
    """Adam on `objective(risk, KL)`; with no objective, on the risk alone."""

    def __init__(
        self,
        net: nn.Module,
        objective: Objective | None,
        lr: float,
        output_lr_factor: float,
        points: int,
    ) -> None:
        self.network, self.ranks = as_network(net), Ranks.of_data(net)
        self.objective, self.points = objective, points
        if self.ranks.group is not None and net.module is not self.network:
            raise TypeError("DistributedDataParallel must wrap a WideNet or a DeepNet")
        self.call = net if self.ranks.group is not None else self.network
        output = list(self.network.head.output.parameters())
        rest = [p for p in self.network.parameters() if all(p is not other for other in output)]
        groups = [
            (rest, lr),
            (output, lr * output_lr_factor),
            ([] if objective is None else list(objective.parameters()), 0.01),
        ]
        self.optimizer = torch.optim.Adam(
            [
                {"params": [p for p in group if p.requires_grad], "peak": peak}
                for group, peak in groups
            ],
            fused=self.network.device.type in ("cpu", "cuda"),
        )

    def _outputs(self, x: Tensor, sampled: bool) -> list[Tensor]:
        """Of the whole batch. Each process computes its rows, and all go on to the same loss."""
        rows = self.ranks.share(len(x))
        results = self.call(x[rows.start : rows.stop], prepared=True, sampled=sampled)
        results = [results] if sampled else list(results)
        if self.ranks.group is None:
            return results
        # DistributedDataParallel averages gradients: right for the KL, which every process has,
        # and undone here for the risk, of which each has a part.
        padded = [
            nn.functional.pad(t, [0, 0] * (t.dim() - 1) + [rows.start, len(x) - rows.stop])
            for t in results
        ]
        return [self.ranks.sum(t, gain=self.ranks.size) for t in padded]

    def __call__(self, x: Tensor, y: Tensor, risk: str, rate: float) -> Tensor:
        """Steps on prepared inputs at `rate` times the peak rate. Returns the batch's 0-1 risk."""
        outputs = self._outputs(x, risk == "surrogate")
        if risk == "surrogate":
            loss, error = (
                surrogate_loss(outputs[0], y).mean(),
                (outputs[0].argmax(1) != y).float().mean(),
            )
        elif risk == "log":
            log_correct = ops.log_correct_probability(outputs[0], outputs[1], y, points=self.points)
            # A blank input has no variance, so it is wrong for certain and has no gradient.
            loss, error = (
                -_LOG_WEIGHT * log_correct.clamp(min=-1e30).mean(),
                -log_correct.detach().expm1().mean(),
            )
        else:
            loss = error = ops.error_probability(
                outputs[0], outputs[1], y, points=self.points
            ).mean()
        if self.objective is not None:
            kl = self.network.kl()
            loss = loss + self.objective.penalty(kl) if risk == "log" else self.objective(loss, kl)
        self.optimizer.zero_grad()
        loss.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["peak"]
        self.optimizer.step()
        return error.detach()
