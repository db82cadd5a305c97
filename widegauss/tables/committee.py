"""Trains the means of a WideNet as a committee of narrow networks that lie side by side in it.

Each member leaves out its own fold of the rows. The folds tell when to stop and which features
help, yet every row trains most of the members. The network's logits are the members' mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss import ops
from widegauss.activations import Activation
from widegauss.nn import WideNet
from widegauss.training.checkpoint import History

_MEMBERS = 4
_MOST_CHECKED_ROWS = 2000  # in a fold
_LEAST_STEPS, _CHECKS = 50, 4  # in an epoch
_PATIENCE = 100  # steps, besides half of those that led to the best
_DROPOUT, _WEIGHT_DECAY, _LABEL_SMOOTHING = 0.1, 0.1, 0.02
_GATE_RATE, _GATE_SHRINKAGE = 3.0, 0.05
_AVERAGING = 0.02  # the least share that a step has in the running mean of the weights


@dataclass(frozen=True)
class Members:
    """Tensors whose first dimension is the member. `gates` scale the inputs, and shrink to 0."""

    gates: Tensor
    weights: list[Tensor]  # [members, inputs, outputs]
    biases: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [self.gates, *self.weights, *self.biases]

    def copy(self) -> "Members":
        gates, *rest = (tensor.detach().clone() for tensor in self.tensors())
        return Members(gates, rest[: len(self.weights)], rest[len(self.weights) :])

    def logits(self, x: Tensor, hidden: Callable[[Tensor], Tensor]) -> Tensor:
        x = torch.baddbmm(self.biases[0], x, self.weights[0] * self.gates)
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            x = torch.baddbmm(bias, hidden(x), weight)
        return x

    @torch.no_grad()
    def install(self, net: WideNet, inputs: Tensor) -> None:
        """As the means of `net`, of whose features they saw those numbered in `inputs`."""
        count, last = len(self.gates), len(self.weights) - 1
        for depth, layer in enumerate(net.head.layers):
            weight, bias = self.weights[depth].mT, self.biases[depth][:, 0]
            if depth == 0:
                weight, bias = (weight * self.gates.mT).flatten(0, 1), bias.flatten()
            elif depth < last:
                weight, bias = torch.block_diag(*weight), bias.flatten()
            else:
                weight, bias = torch.cat(list(weight), 1) / count, bias.mean(0)
            columns = inputs if depth == 0 else slice(weight.shape[1])
            assert layer.bias is not None
            layer.weight.mean.zero_()
            layer.weight.mean[: len(weight), columns] = weight.to(net.dtype) / layer.weight.scale
            layer.bias.mean.zero_()
            layer.bias.mean[: len(bias)] = bias.to(net.dtype) / layer.bias.scale


@dataclass(frozen=True)
class Trained:
    members: Members
    score: float  # the weighted Brier score on the folds
    history: History


def _untrained(net: WideNet, inputs: int, most: int, generator: torch.Generator) -> Members:
    widths = [layer.out_features for layer in net.head.layers[:-1]]
    count = min(_MEMBERS, most, *widths)
    sizes = [inputs, *(width // count for width in widths), net.out_features]
    shapes = [(count, *pair) for pair in pairwise(sizes)]
    options: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    weights = [torch.randn(shape, **options) for shape in shapes]
    weights = [(weight / math.sqrt(weight.shape[1])).to(net.device) for weight in weights]
    biases = [torch.zeros_like(weight[:, :1]) for weight in weights]
    members = Members(torch.ones_like(weights[0][..., :1]), weights, biases)
    for tensor in members.tensors():
        tensor.requires_grad_()
    return members


def _folds(rows: int, members: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """For each member, the rows that it trains on, and those that it is checked on."""
    order = torch.randperm(rows, generator=generator, device="cpu")
    size = min(rows // max(2, members), _MOST_CHECKED_ROWS)
    turned = torch.stack([order.roll(-member * size) for member in range(members)])
    return turned[:, size:], turned[:, : max(1, size)]


def _with_dropout(activation: Activation, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
    def hidden(x: Tensor) -> Tensor:
        kept = torch.rand(x.shape[1:], generator=generator, device="cpu").to(x) > _DROPOUT
        if activation.name == "sign":  # which has a gradient only once it is blurred
            units = ops.activation_moments(x, torch.full_like(x, 0.1), activation=activation)[0]
        else:
            units = activation(x)
        return units * (kept / (1 - _DROPOUT))

    return hidden


@torch.enable_grad()
def train_committee(
    net: WideNet,
    x: Tensor,
    y: Tensor,
    weight: Tensor,
    *,
    epochs: int,
    lr: float,
    batch_size: int,
    seed: int,
    report: Callable[[int, str], None],
) -> Trained:
    """AdamW on the weighted cross-entropy of float32 features, for at most `epochs`.

    It leaves `net` as it is. A seed gives the same folds, whatever the features.
    """
    generator = torch.Generator().manual_seed(seed)
    members = _untrained(net, x.shape[1], len(x), generator)
    training, checked = _folds(len(x), len(members.gates), torch.Generator().manual_seed(seed))
    groups: list[dict[str, Any]] = [
        {"params": members.weights, "weight_decay": _WEIGHT_DECAY},
        {"params": members.biases},
        {"params": [members.gates], "lr": lr * _GATE_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=0, fused=True)
    hidden = _with_dropout(net.head.activation, generator)
    checked_x, checked_y = x[checked], y[checked]
    checked_share = weight[checked] / weight[checked].sum().clamp(min=1e-30)
    checked_target = functional.one_hot(checked_y, net.out_features)

    steps = max(_LEAST_STEPS, math.ceil(training.shape[1] / batch_size))
    average = members.copy()
    best, best_score, best_step, history = members.copy(), math.inf, 0, []
    for step in range(1, epochs * steps + 1):
        shape = (len(training), batch_size)
        picks = torch.randint(training.shape[1], shape, generator=generator, device="cpu")
        rows = training.gather(1, picks)
        logits = members.logits(x[rows], hidden)
        losses = functional.cross_entropy(
            logits.mT, y[rows], reduction="none", label_smoothing=_LABEL_SMOOTHING
        )
        optimizer.zero_grad()
        ((losses * weight[rows]).sum() / batch_size).backward()
        optimizer.step()
        with torch.no_grad():
            shrinkage = _GATE_SHRINKAGE * _GATE_RATE * lr
            members.gates.copy_(functional.softshrink(members.gates, shrinkage))
            for mean, tensor in zip(average.tensors(), members.tensors(), strict=True):
                mean.lerp_(tensor, max(_AVERAGING, 3 / (step + 2)))
        if step % (steps // _CHECKS):
            continue
        logits = average.logits(checked_x, net.head.activation)
        score = float(((logits.softmax(2) - checked_target).square().sum(2) * checked_share).sum())
        if not math.isfinite(score):
            raise FloatingPointError(f"the prior's training diverged in step {step}: lower lr")
        error = float((logits.argmax(2) != checked_y).double().mean())
        history.append({"epoch": step / steps, "fold_error": error, "fold_score": score})
        report(step // steps, f"error on the folds {error:.4f}")
        if score < best_score:
            best, best_score, best_step = average.copy(), score, step
        elif step > 1.5 * best_step + _PATIENCE:
            break
    return Trained(best, best_score, history)
