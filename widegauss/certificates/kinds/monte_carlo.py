"""The empirical risk, from draws of the real network: a fresh one for every example and pass."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.progress import progress_bar
from widegauss._utils.ranks import Ranks
from widegauss.certificates.inequalities import monte_carlo_upper, pac_bayes_bound
from widegauss.certificates.kind import Figures, Request
from widegauss.certificates.record import Record, require
from widegauss.certificates.redrawing import fresh_seed
from widegauss.certificates.sample import Sample, by_class
from widegauss.certificates.stochastic import StochasticKind
from widegauss.data.examples import Examples, row_numbers
from widegauss.data.tensors import is_finite
from widegauss.losses import Loss
from widegauss.nn.base import NotFiniteError
from widegauss.nn.network import Network
from widegauss.nn.sampling.network import normals_per_draw
from widegauss.ops.arguments import seed_tensor
from widegauss.ops.kl_inverse import kl_interval
from widegauss.ops.sampling import Draws

_PILOT_DRAWS = 16384
_MOST_WORK = 4e10  # normals drawn; some tens of seconds on two cores
_LEVEL = 1e-9  # of each interval that `verify` compares


def losses_by_class(
    net: Network,
    examples: Examples,
    loss: Loss,
    passes: int,
    seed: int,
    ranks: Ranks,
    progress: bool = False,
) -> Tensor:
    """The losses' shares of passes * len(examples) independent draws, as `by_class` sums them."""
    bits, broken = seed_tensor(seed, net.device), False
    classes = net.out_features if loss.has_classes else 0
    errors = by_class(row_numbers(0), classes)
    share, shown = ranks.share(len(examples)), progress and ranks.rank + net.shards.rank == 0
    with progress_bar("certifying", len(share), shown) as report:
        for first, x, y in examples.batches(net.batch_rows(), ranks.rank, ranks.size):
            targets = y.to(net.device)
            for outputs, slack in net.draw(net.place(x), Draws(bits, passes, first)):
                broken |= not is_finite(outputs)
                if not broken:
                    errors += by_class(y, classes, loss.shares(outputs, targets, slack).sum(1))
            report(first + len(x) - share.start, "")
    if any(ranks.gather(broken)):
        raise NotFiniteError("the network's outputs hold NaN or infinity")
    return torch.stack(ranks.gather(errors)).sum(0)


def mean_share(
    net: Network, examples: Examples, loss: Loss, passes: int, seed: int, ranks: Ranks
) -> float:
    total = losses_by_class(net, examples, loss, passes, seed, ranks).sum()
    return float(total) / (passes * len(examples))


def tail_allowance(net: Network) -> float:
    """A normal's radius comes from 32 bits, which cuts off a tail of probability 2^-32."""
    return normals_per_draw(net.head, net.body) * 2.0**-32


def pilot_risk(net: Network, examples: Examples, loss: Loss, seed: int, ranks: Ranks) -> float:
    """A rough risk, from draws under another key than `seed`, which no certificate counts."""
    some = examples.subset(row_numbers(0, len(examples), -(-len(examples) * 4 // _PILOT_DRAWS)))
    passes = 4 * max(1, _PILOT_DRAWS // (4 * len(some)))
    return mean_share(net, some, loss, passes, seed ^ 2**63, ranks)


def most_passes(net: Network, examples: int) -> int:
    return max(4, int(_MOST_WORK / (examples * max(normals_per_draw(net.head, net.body), 256))))


def passes_for(mc_error: float, slack_after: Callable[[int], float], most: int) -> int:
    """The fewest passes, in fours, that should add under `mc_error`, with a tenth to spare."""
    options = range(4, most + 1, 4)
    enough = bisect.bisect_left(options, True, key=lambda n: slack_after(n) <= 0.9 * mc_error)
    return options[min(enough, len(options) - 1)]


def _enough_passes(request: Request, examples: Examples, kl: float, seed: int) -> int:
    """For `mc_error`. They are fixed before the draws that count."""
    net, m, choices = request.model, len(examples), request.network_choices
    rough = pilot_risk(net, examples, request.loss, seed, request.ranks)
    exact = pac_bayes_bound(rough, kl, m, request.delta, choices)

    def slack_after(passes: int) -> float:
        draws = passes * m
        upper = monte_carlo_upper(round(rough * draws), draws, request.delta_mc, request.attempts)
        return pac_bayes_bound(upper, kl, m, request.delta, choices) - exact

    return passes_for(request.mc_error, slack_after, most_passes(net, m))


def _agree(risks: tuple[float, float], draws: tuple[int, int], level: float) -> bool:
    (low, high), (other_low, other_high) = (
        kl_interval(risk, math.log(2 / level) / n) for risk, n in zip(risks, draws, strict=True)
    )
    return other_low <= high and low <= other_high


class MonteCarlo(StochasticKind):
    method = "monte_carlo"

    def spent(self, delta_mc: float) -> float:
        return checks.probability("delta_mc", delta_mc)

    def measure_risk(self, request: Request, sample: Sample, kl: float) -> dict[str, Any]:
        net, ranks = request.model, request.ranks
        examples, seed = request.rows_and_seed(self.method, sample.examples)
        passes = request.passes or _enough_passes(request, examples, kl, seed)
        errors = losses_by_class(net, examples, sample.loss, passes, seed, ranks, request.progress)
        return {
            "passes": passes,
            "draws": passes * len(sample.examples),
            "errors": sample.total(errors),
            "class_errors": sample.class_errors(errors, passes),
            "allowance": tail_allowance(net),
            "seed": seed,
            "replayed": request.seed is not None,
        }

    def empirical(self, cert: Figures) -> dict[str, Any]:
        if not (0 <= cert.errors <= cert.draws and 0 < cert.draws == cert.passes * cert.examples):
            raise ValueError("the counts behind the empirical risk do not fit together")
        upper = monte_carlo_upper(cert.errors, cert.draws, cert.delta_mc, cert.attempts)
        return {
            "empirical_risk": cert.errors / cert.draws,
            "empirical_upper": min(1.0, upper + cert.allowance),
        }

    def how(self, cert: Record) -> str:
        return f"{cert.draws:,} independent draws"

    def redo_risk(self, cert: Record, net: Network, sample: Sample, progress: bool) -> str:
        require(
            cert.allowance >= tail_allowance(net),
            "the allowance for the generator's tails was changed",
        )
        passes, alone = min(cert.passes, most_passes(net, cert.examples)), Ranks()
        errors = losses_by_class(
            net, sample.examples, sample.loss, passes, fresh_seed(net, alone), alone, progress
        )
        draws = passes * cert.examples
        risk = float(errors.sum()) / draws
        found = (
            f"{draws:,} fresh draws give {risk * sample.loss.high:.5f}, against the recorded "
            f"{cert.empirical_risk:.5f}"
        )
        require(
            _agree((cert.errors / cert.draws, risk), (cert.draws, draws), _LEVEL),
            f"the empirical risk was changed: {found}",
        )
        classes = zip(
            cert.class_counts, cert.class_errors, sample.class_errors(errors, passes), strict=False
        )
        for rows, recorded, again in classes:
            counts = (rows * cert.passes, rows * passes)
            require(
                rows == 0 or _agree((recorded, again), counts, _LEVEL / sample.classes),
                f"a class's error was changed: fresh draws give {again:.5f}, not {recorded:.5f}",
            )
        return found
