"""A fixed model with a threshold on its score."""

import copy
import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from widegauss._utils.precision import full_precision
from widegauss.nn.base import finite
from widegauss.nn.fixed_model import as_logits, outputs_of, place
from widegauss.nn.single import SingleNet

ABSTAIN = -1


def scores(logits: Tensor, positive: int | None) -> Tensor:
    """The log-odds of the `positive` class against the rest, or with None of the leading class."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    own = classes == (logits.argmax(1, keepdim=True) if positive is None else positive)
    rivals = logits.masked_fill(own, -math.inf)
    best = rivals.amax(1)
    rest = best + (rivals - best[:, None]).exp().sum(1).log()  # ONNX's logsumexp may overflow
    return logits.masked_fill(~own, -math.inf).amax(1) - rest


class ThresholdRule(nn.Module):
    """What `certify_threshold` makes, around its own copy of a model. It gives int64 [rows].

    That is 1 where the score of the class `positive` is above `threshold`, and otherwise 0. With no
    such class, it is the leading class where its score is above `threshold`, and otherwise -1.
    """

    threshold: Tensor

    def __init__(
        self,
        model: nn.Module,
        threshold: Tensor,
        positive: int | None,
        input_shape: Iterable[int],
        input_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.model, self.positive = copy.deepcopy(model).requires_grad_(False), positive
        self.register_buffer("threshold", threshold)
        self.input_shape, self.input_dtype = tuple(input_shape), input_dtype
        self.certificate: Any = None
        self.train()

    @property
    def scaler(self) -> Any:
        return self.model.scaler if isinstance(self.model, SingleNet) else None

    def train(self, mode: bool = True) -> Self:
        """It is always in evaluation mode, which is what its certificate covers."""
        return super().train(False)

    def logits(self, x: Any) -> Tensor:
        return as_logits(outputs_of(self.model, place(self.model, x)))

    def decide(self, logits: Tensor) -> Tensor:
        above = scores(logits, self.positive) > self.threshold
        return above.long() if self.positive is not None else logits.argmax(1).where(above, ABSTAIN)

    def forward(self, x: Any) -> Tensor:
        """It computes as the certificate did, with no TF32 or autocast."""
        if torch.compiler.is_compiling():
            return self.decide(self.logits(x))
        with torch.no_grad(), full_precision():
            return self.decide(finite(self.logits(x)))
