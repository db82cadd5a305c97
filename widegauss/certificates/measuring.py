"""Runs a fixed module on examples, and counts its losses with a margin for rounding."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from widegauss.certificates.guards import PROBED_ROWS, check_rows_are_separate
from widegauss.data.examples import Examples
from widegauss.losses import Loss
from widegauss.nn.base import finite
from widegauss.nn.fixed_model import as_logits, hash_of, outputs_of, place
from widegauss.nn.single import SingleNet

_SLACK = 64  # machine epsilons of the summed size of the last layer's terms
# Losses are counted at half the slack, at the slack, and at twice it. Another machine rounds
# differently, and its two outer counts enclose this one's middle count.
MARGINS = (0.5, 1.0, 2.0)


def _size_of_terms(layer: nn.Linear, x: Tensor) -> Tensor:
    size = x.abs() @ layer.weight.abs().amax(0)
    return size if layer.bias is None else size + layer.bias.abs().max()


class Measured:
    """A fixed module under a loss. If that has classes, one output stands for two."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self.model, self.loss = model, loss
        self.only_probabilities = loss.has_classes  # whether its one logit has stayed from 0 to 1

    def __call__(self, x: Tensor) -> Tensor:
        outputs = finite(outputs_of(self.model, x))
        self.only_probabilities &= outputs.shape[1] == 1 and bool(
            outputs.clamp(0, 1).equal(outputs)
        )
        return as_logits(outputs) if self.loss.has_classes else outputs

    def outputs(self, examples: Examples) -> int:
        """How many it has. It also checks that the module treats each row alone."""
        x = place(self.model, examples.spread(2 * PROBED_ROWS)[0])
        check_rows_are_separate(self, x, "the model")
        return self(x).shape[1]

    def with_slack(self, examples: Examples) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each batch: the outputs, y, and how far rounding may have moved a difference."""
        last: list[Any] = []

        def remember(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            last[:] = layer, inputs, output

        before = hash_of(self.model)
        rows = self.model.source.batch_rows() if isinstance(self.model, SingleNet) else 256
        with ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(remember))
            for _, x, y in examples.batches(rows):
                last.clear()
                outputs = self(place(self.model, x))
                size = outputs.abs().amax(1)
                if last and last[1] and last[2].shape[:-1] == size.shape:
                    size = torch.maximum(size, _size_of_terms(last[0], last[1][0]))
                yield outputs, y.to(size.device), size * (_SLACK * torch.finfo(outputs.dtype).eps)
        if hash_of(self.model) != before:
            raise ValueError("the model changes its own tensors as it runs, so it is not fixed")

    def refuse_probabilities(self) -> None:
        if self.only_probabilities:
            raise ValueError(
                "the model's one output is always from 0 to 1, as a probability is, but must be a "
                "logit, which is above 0 for class 1: leave the closing sigmoid off"
            )

    def losses(self, examples: Examples) -> Tensor:
        """Float64 [margins, examples] on the CPU, as shares of the largest loss."""
        found = []
        for outputs, y, slack in self.with_slack(examples):
            shares = [self.loss.shares(outputs[:, None], y, m * slack[:, None]) for m in MARGINS]
            found.append(torch.cat(shares, 1).T.cpu())
        self.refuse_probabilities()
        return torch.cat(found, 1).double()
