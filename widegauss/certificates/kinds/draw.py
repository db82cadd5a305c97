"""One network drawn from the posterior, the best of several (Rivasplata et al. 2020).

With probability 1 - delta over the sample and R draws h, every one of them has

    m kl(sample error || true error) <= log(rho(h) / pi(h)) + log(2 sqrt(m) K R / delta).

The ratio is that of the exact draw. Rounding the weights is part of what the network computes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.progress import progress_bar
from widegauss.certificates.fixed import (
    FixedKind,
    Part,
    require_same_tensors,
    single_for,
)
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.inequalities import single_draw_bound
from widegauss.certificates.kind import Figures, Request
from widegauss.certificates.measuring import Measured
from widegauss.certificates.record import Record, close, require
from widegauss.certificates.sample import Sample
from widegauss.certificates.stochastic import exact_kl, redo_prior, redo_sample
from widegauss.data.examples import Examples, row_numbers
from widegauss.data.row_sets import RowSet
from widegauss.losses import Loss
from widegauss.nn.body import run_body
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network
from widegauss.nn.single import SingleNet
from widegauss.ops.dense import linear

# Which candidate is kept may be decided in any way. Most are dropped on a part of the rows.
_ROUNDS = (12, 3, 1)  # each takes one row in so many, and keeps a quarter of the candidates
_FEWEST_ROWS = 5000


def _normals(seed: int, candidate: int, tensor: int, count: int) -> Tensor:
    """A sign and 63 bits for each. NumPy promises that this stream never changes."""
    words = np.random.PCG64([seed, candidate, tensor]).random_raw(count)
    tails = ((words >> np.uint64(1)).astype(np.float64) + 0.5) * 2.0**-64
    signs = 1 - 2 * (words & np.uint64(1)).astype(np.float64)
    return torch.special.ndtri(torch.from_numpy(tails)) * torch.from_numpy(signs)


def tail_allowance(net: Network, candidates: int) -> float:
    """The chance, which is taken from delta, that an exact normal would lie beyond `_normals`."""
    return candidates * sum(tensor.mean.numel() for tensor in gaussians(net)) * 2.0**-63


def set_candidate(single: SingleNet, seed: int, candidate: int) -> float:
    """Gives `single` that draw's weights. Returns log(posterior / prior) at them, rounded up."""
    weights, log_ratio = [], 1e-6
    for number, tensor in enumerate(gaussians(single.source)):
        parts = (tensor.mean, tensor.exact_std(), tensor.prior_mean, tensor.prior_std)
        mean, std, prior_mean, prior_std = (part.detach().cpu().double() for part in parts)
        noise = _normals(seed, candidate, number, mean.numel()).reshape(mean.shape)
        weights.append(mean + std * noise)
        in_prior = (mean - prior_mean + std * noise) / prior_std
        terms = (in_prior - noise) * (in_prior + noise) / 2 + (prior_std / std).log()
        log_ratio += float(terms.sum() + 1e-12 * terms.abs().sum())
    single.set_weights(weights)
    return log_ratio


def _batches(single: SingleNet, examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    for _, x, y in examples.batches(single.source.batch_rows()):
        yield single.scaled(single.place(x)), y.to(single.device)


def _summed_loss(single: SingleNet, loss: Loss, x: Tensor, y: Tensor) -> float:
    """On the ops' products, which are faster than its own. This only helps to pick a candidate."""
    x = x if single.body is None else run_body(single.body, x)
    for layer in single.layers:
        if isinstance(layer, nn.Linear):
            x = linear(x, layer.weight, False)
            x = x if layer.bias is None else x.add_(layer.bias)
        else:
            x = layer(x)
    return float(loss.shares(x[:, None], y, x.new_zeros(1, 1)).sum())


def best_candidate(
    single: SingleNet,
    examples: Examples,
    loss: Loss,
    seed: int,
    candidates: int,
    cost: tuple[float, int],
    progress: bool,
) -> int:
    """`cost` is delta and the number of choices that the bound pays for."""
    left, m = list(range(candidates)), len(examples)
    for stride in _ROUNDS:
        if len(left) == 1:
            break
        count = min(m, max(_FEWEST_ROWS, m // stride))
        some = examples.subset(row_numbers(count) * m // count)
        held = list(_batches(single, some)) if some.in_memory else None
        bounds = {}
        with progress_bar(f"trying draws on {count:,} rows", len(left), progress) as report:
            for done, candidate in enumerate(left, 1):
                log_ratio = set_candidate(single, seed, candidate)
                batches = held or _batches(single, some)
                errors = sum(_summed_loss(single, loss, x, y) for x, y in batches)
                bounds[candidate] = single_draw_bound(errors * m / count, log_ratio, m, *cost)
                report(done, "")
        left = sorted(left, key=bounds.__getitem__)[: 1 if count == m else -(-len(left) // 4)]
    return left[0]


def _record_every_row(single: SingleNet, sample: Sample) -> None:
    """A drawn network learned from the prior's rows, the posterior's, and those that picked it."""
    rows = single.provenance.rows
    single.provenance.rows = replace(rows, seen=rows.seen | RowSet.of(sample.given.row_keys))


class Draw(FixedKind):
    method = "draw"

    def covers(self, cert: Record) -> str:
        return (
            "It is deterministic: a PAC-Bayes bound covers exactly these weights, which were drawn "
            "from the trained posterior."
        )

    def choose(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        net, candidates, choices = request.model, request.candidates, request.network_choices
        single = single_for(net, sample)
        exact_kl(net)  # refuses NaN
        examples, seed = request.rows_and_seed(self.method, sample.examples)
        cost = (request.delta, choices * request.attempts * candidates)
        kept = best_candidate(
            single, examples, sample.loss, seed, candidates, cost, request.progress
        )
        _record_every_row(single, sample)
        return single, {
            "kl": set_candidate(single, seed, kept),
            "allowance": tail_allowance(net, candidates),
            "prior_choices": choices,
            "attempts": request.attempts,
            "seed": seed,
            "replayed": request.seed is not None,
            "details": {"candidates": candidates, "candidate": kept},
        }

    def bound_of(self, cert: Figures, part: Part) -> float:
        candidates = checks.integer("candidates", cert.details.get("candidates"))
        delta = part.delta * (1 - cert.allowance / cert.delta)
        if not 0 < delta <= part.delta:
            raise ValueError(f"delta is {cert.delta}, but must be above {cert.allowance:.1e}")
        choices = cert.prior_choices * cert.attempts * candidates
        return single_draw_bound(part.errors, cert.kl, part.examples, delta, choices)

    def figures(self, cert: Record) -> dict[str, str]:
        costs = (
            f"{cert.kl:,.1f}, the best of {cert.details['candidates']:,} draws, and "
            f"{math.log2(cert.prior_choices):.4g} bits for the choice of prior"
        )
        return {**super().figures(cert), "log ratio": costs}

    def redo(self, cert: Record, request: Request) -> list[str]:
        single = request.model
        require(
            isinstance(single, SingleNet), "this certificate is about a single network: pass that"
        )
        candidates, kept = cert.details["candidates"], cert.details.get("candidate")
        require(cert.seed is not None and kept in range(candidates), "the draw was changed")
        assert cert.seed is not None and kept is not None
        with exact_evaluation(single), exact_evaluation(single.source):
            prior = redo_prior(single.source)
            require(
                single.weights_hash() == cert.weights_hash,
                "the weights were changed: their hash is not the certified model's",
            )
            sample = redo_sample(cert, single.source, request)
            require(
                cert.allowance >= tail_allowance(single.source, candidates),
                "the allowance for the generator's tails was changed",
            )
            ratios: list[float] = []
            require_same_tensors(
                single,
                lambda again: ratios.append(set_candidate(again, cert.seed or 0, kept)),
                "the recorded draw",
            )
            require(
                close(cert.kl, ratios[0], 1e-9),
                f"the log ratio was changed: the draw's is {ratios[0]:.4f}",
            )
            count = self.redo_count(
                cert, sample, Measured(single, sample.loss).losses(sample.examples)
            )
        return [
            prior,
            f"the weights are the recorded draw, at a log ratio of {ratios[0]:,.1f}",
            count,
        ]
