"""Draws of a whole network, and the predictions that they give."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import full_precision
from widegauss.nn.gaussian import gaussians
from widegauss.nn.pipeline import finite
from widegauss.nn.sampling import heads
from widegauss.nn.sampling.per_example import PerExample
from widegauss.ops.sampling import Draws
from widegauss.reference.arguments import Seed, seed_tensor

if TYPE_CHECKING:
    from widegauss.nn.network import Network

RULES = ("stochastic", "vote", "mean")
_HIDDEN_VALUES, _DRAWN_VALUES = 2**21, 2**20  # held at once
_MOST_ROWS = 1024
_GROUP = 4  # the kernels number draws in fours


def _widths(net: "Network") -> list[int]:
    """Of the head's hidden layers, or of a linear head's input; the same on every process."""
    return [*(layer.out_features for layer in net.head.layers[:-2]), net.head.width]


def batch_rows(net: "Network") -> int:
    return max(1, min(_MOST_ROWS, _HIDDEN_VALUES // max(*_widths(net), net.out_features)))


def normals_per_draw(net: "Network") -> int:
    """At most this many."""
    below = 0 if net.body is None else sum(tensor.mean.numel() for tensor in gaussians(net.body))
    return below + sum(_widths(net)) + net.out_features


def leads(outputs: Tensor, labels: Tensor) -> Tensor:
    """[rows, draws]: how far each row's own class is ahead of the others in [rows, draws, q]."""
    own = labels.clamp(min=0)[:, None, None].expand(-1, outputs.shape[1], 1)
    return outputs.gather(2, own)[..., 0] - outputs.scatter(2, own, -torch.inf).amax(2)


def _in_steps(draws: Draws, step: int) -> Iterator[Draws]:
    for first in range(0, draws.count, step):
        yield replace(draws, count=min(step, draws.count - first), first=draws.first + first)


def _under_a_sampled_body(
    net: "Network", x: Tensor, draws: Draws
) -> Iterator[tuple[Tensor, Tensor]]:
    assert net.body is not None
    per_example = PerExample(net.body, x[0])
    for some in _in_steps(draws, _GROUP):
        # Each draw has its own input to the head, whose draw k is the first of group k.
        each = [
            heads.sampler(net.head, below)(replace(some, count=1, first=_GROUP * (some.first + k)))
            for k, below in enumerate(per_example(x, some).unbind(1))
        ]
        outputs, slacks = zip(*each, strict=True)
        yield torch.cat(outputs, 1), torch.stack(slacks, 1)


@torch.no_grad()
def draw(net: "Network", x: Tensor, draws: Draws) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields outputs [rows, some draws, q], and their rounding slack [rows, some draws or 1]."""
    x = net.prepare(x)
    if net.sampled_body is not None:
        yield from _under_a_sampled_body(net, x, draws)
        return
    sampler = heads.sampler(net.head, x, net.shards.sum)
    stored = net.out_features
    if net.head.hidden is not None and not heads.is_fused(net.head):
        stored = max(stored, *_widths(net))
    groups = max(1, _DRAWN_VALUES // (len(x) * stored * _GROUP))
    for some in _in_steps(draws, groups * _GROUP):
        outputs, slack = sampler(some)
        yield outputs, slack[:, None]


def _batches(net: "Network", x: Tensor, count: int, seed: Seed) -> Iterator[tuple[Tensor, Draws]]:
    step = net.batch_rows()
    if isinstance(seed, Tensor) and seed.shape == (len(x),) and seed.dtype == torch.int64:
        if net.sampled_body is not None:
            step = 1
        for rows, seeds in zip(x.split(step), seed.to(net.device).split(step), strict=True):
            yield rows, Draws(seeds.squeeze(0), count)
        return
    bits = seed_tensor(seed, net.device)
    bits = net.shards.sum(bits * (net.shards.rank == 0))  # the first process's
    for first in range(0, len(x), step):
        yield x[first : first + step], Draws(bits, count, first)


def sample(net: "Network", x: Any, draws: int | None, seed: Seed) -> Tensor:
    x, count = net.checked_rows(x), 1 if draws is None else checks.size("draws", draws, "draws")
    shape = (len(x), count, net.out_features)
    checks.fits_in_memory(f"a sample of shape {shape}", 8 * len(x) * count * net.out_features)
    parts = [torch.empty(0, *shape[1:], dtype=net.dtype, device=net.device)]
    for rows, own in _batches(net, x, count, seed) if len(x) else ():
        parts.append(torch.cat([outputs for outputs, _ in draw(net, rows, own)], 1))
    outputs = torch.cat(parts)
    return outputs[:, 0] if draws is None else outputs


def _tallies(net: "Network", x: Any, count: int, seed: Seed) -> Iterator[Tensor]:
    """For each batch, [rows, q]: how many of `count` draws pick each class."""
    x, count = net.checked_rows(x), checks.size("draws", count, "draws")
    yield torch.zeros(0, net.out_features, dtype=torch.int64, device=net.device)
    for rows, own in _batches(net, x, count, seed) if len(x) else ():
        tally = torch.zeros(len(rows), net.out_features, dtype=torch.int64, device=net.device)
        for outputs, _ in draw(net, rows, own):
            picked = finite(outputs).argmax(2)
            tally.scatter_add_(1, picked, torch.ones_like(picked))
        yield tally


def votes(net: "Network", x: Any, draws: int, seed: Seed) -> Tensor:
    with full_precision():
        return torch.cat(list(_tallies(net, x, draws, seed))).double() / draws


@torch.no_grad()
def predict(net: "Network", x: Any, rule: str, draws: int, seed: Seed) -> Tensor:
    if checks.choice("rule", rule, RULES) == "mean":
        rows = net.checked_rows(x)
        means = (net(some, covariance="diagonal")[0] for some in rows.split(net.batch_rows()))
        return torch.cat([finite(M).argmax(-1) for M in means])
    with full_precision():  # as the certificate computed
        tallies = _tallies(net, x, 1 if rule == "stochastic" else draws, seed)
        return torch.cat([tally.argmax(1) for tally in tallies])
