"""Draws of a whole network, with weights of their own for every example."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from widegauss.nn.gaussian import gaussians
from widegauss.nn.heads.base import Head, Total
from widegauss.nn.sampling.head import is_fused, sampler
from widegauss.nn.sampling.per_example import PerExample
from widegauss.ops.sampling import Draws

_HIDDEN_VALUES, _DRAWN_VALUES = 2**21, 2**20  # held at once
_BATCH_ROWS = 1024
_GROUP = 4  # the kernels number draws in fours
# Outputs [rows, some draws, q], and their rounding slack [rows, some draws or 1].
Drawn = Iterator[tuple[Tensor, Tensor]]


def _widths(head: Head) -> list[int]:
    """Of the head's hidden layers, or of a linear head's input; the same on every process."""
    return [*(layer.out_features for layer in head.layers[:-2]), head.width]


def batch_rows(head: Head) -> int:
    return max(1, min(_BATCH_ROWS, _HIDDEN_VALUES // max(*_widths(head), head.output.out_features)))


def normals_per_draw(head: Head, body: nn.Module | None) -> int:
    """At most this many."""
    below = 0 if body is None else sum(tensor.mean.numel() for tensor in gaussians(body))
    return below + sum(_widths(head)) + head.output.out_features


def _in_steps(draws: Draws, step: int) -> Iterator[Draws]:
    for first in range(0, draws.count, step):
        yield replace(draws, count=min(step, draws.count - first), first=draws.first + first)


def draw_with_body(head: Head, body: nn.Module, x: Tensor, draws: Draws) -> Drawn:
    """For a body that has weights to draw."""
    per_example = PerExample(body, x[0])
    for some in _in_steps(draws, _GROUP):
        # Each draw has its own input to the head, whose draw k is the first of group k.
        each = [
            sampler(head, below)(replace(some, count=1, first=_GROUP * (some.first + k)))
            for k, below in enumerate(per_example(x, some).unbind(1))
        ]
        outputs, slacks = zip(*each, strict=True)
        yield torch.cat(outputs, 1), torch.stack(slacks, 1)


def draw_head(head: Head, x: Tensor, draws: Draws, total: Total) -> Drawn:
    """For a network whose only random weights are the head's."""
    draw, stored = sampler(head, x, total), head.output.out_features
    if head.hidden is not None and not is_fused(head):
        stored = max(stored, *_widths(head))
    groups = max(1, _DRAWN_VALUES // (len(x) * stored * _GROUP))
    for some in _in_steps(draws, groups * _GROUP):
        outputs, slack = draw(some)
        yield outputs, slack[:, None]
