"""`certify` and `evaluate`."""

import bisect
import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.certificates import berry_esseen, monte_carlo
from widegauss.certificates.certificate import (
    METHODS,
    Certificate,
    monte_carlo_upper,
    pac_bayes_bound,
)
from widegauss.certificates.precision import exact_evaluation
from widegauss.data.examples import Examples, as_examples
from widegauss.nn.description import weights_hash
from widegauss.nn.network import Network, as_network
from widegauss.ops.sampling import GENERATOR_VERSION
from widegauss.version import __version__

# How often this process has drawn a certificate for the same weights and data.
_drawn: Counter[tuple[str, str]] = Counter()


class RedrawWarning(UserWarning):
    """The same model was certified again, and the best of several draws is not a certificate."""


def check_confidence(delta: float, delta_mc: float, method: str) -> float:
    """The delta_mc that `method` spends."""
    checks.probability("delta", delta)
    if checks.choice("method", method, METHODS) == "berry_esseen":
        if delta_mc != 0:
            checks.probability("delta_mc", delta_mc)
        return 0.0
    if delta + checks.probability("delta_mc", delta_mc) >= 1:
        raise ValueError(f"delta + delta_mc is {delta + delta_mc:g}, which leaves no confidence")
    return float(delta_mc)


def exact_kl(net: Network) -> float:
    """In float64, rounded up."""
    kl = float(net.kl(torch.float64))
    if not 0 <= kl < math.inf:
        raise ValueError(
            f"the KL is {kl}: the weights hold NaN or infinity, or a deviation is zero"
        )
    return kl * (1 + 1e-10)


def check_rows_are_separate(net: Network, examples: Examples) -> None:
    """A frozen body runs on batches, so it must treat each row alone, and always alike."""
    if net.body is None or net.sampled_body is not None:
        return
    x = net.place(examples.fetch(torch.arange(min(len(examples), 8)))[0])
    together = net.prepare(x)[[0, -1]]
    apart = torch.cat([net.prepare(x[[i, i]])[:1] for i in (0, -1)])
    if (together - apart).abs().max() > 1e-3 * together.abs().max():
        raise ValueError(
            "the body's output for an example depends on the rest of its batch, or on chance, "
            "so losses are not independent"
        )


def _passes_for(
    mc_error: float, bound_after: Callable[[int], float], exact: float, most: int
) -> int:
    """The fewest passes, in fours, that should add under `mc_error`, with a tenth to spare."""
    options = range(4, most + 1, 4)
    enough = bisect.bisect_left(
        options, True, key=lambda passes: bound_after(passes) - exact <= 0.9 * mc_error
    )
    return options[min(enough, len(options) - 1)]


def certify(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.025,
    delta_mc: float = 0.01,
    method: str = "monte_carlo",
    prior_choices: int = 1,
    mc_error: float = 0.001,
    passes: int | None = None,
    attempts: int = 1,
    seed: int | None = None,
    group: Any = None,
    progress: bool = False,
) -> Certificate:
    """A bound on the true error of the stochastic network, at confidence 1 - delta - delta_mc.

    `x`, `y` are tensors or arrays, or `x` is a Dataset or a DataLoader. They must be an independent
    sample; the posterior may have been trained on it. Rows that a learned prior saw are left out.

    `prior_choices` is the size of the family, fixed before seeing the data, that the prior came
    from; the network's own record counts if it is larger. "monte_carlo" draws the real network
    until that adds about `mc_error` to the bound (within a limit on work), or for `passes` passes.
    To keep the best of several such certificates, give their number as `attempts` in each call.
    A `seed` is for replay only. "berry_esseen" draws nothing, and spends no `delta_mc`.

    Under DistributedDataParallel, or with a process `group`, every process passes all the data and
    takes its share of the rows.
    """
    network = as_network(net)
    ranks = Ranks.of_data(net) if group is None else Ranks(group)
    delta_mc = check_confidence(delta, delta_mc, method)
    choices = max(checks.whole("prior_choices", prior_choices), network.provenance.prior_choices)
    checks.probability("mc_error", mc_error)
    attempts = checks.whole("attempts", attempts)
    passes = None if passes is None else checks.whole("passes", passes, 1, 2**30)
    seed, replayed = (
        (None, False) if seed is None else (checks.whole("seed", seed, 0, 2**64 - 1), True)
    )
    if network.out_features < 2:
        raise ValueError("net has one output, but a classifier needs one for each class")
    given = as_examples(x, y, network.out_features)

    with exact_evaluation(network):
        network.check_prior()
        whole = network.whole()
        hashes = (
            network.shards.gather("" if whole is None else weights_hash(whole))[0],
            given.sha256(),
        )
        for processes in (ranks, network.shards):
            processes.agree(
                "weights, data or settings",
                (hashes, delta, delta_mc, method, choices, mc_error, passes, attempts, seed),
            )
        examples = network.provenance.unseen(given)
        check_rows_are_separate(network, examples)
        kl, m = exact_kl(network), len(examples)

        def bound_of(upper: float) -> float:
            return pac_bayes_bound(upper, kl, m, delta, choices)

        if method == "berry_esseen":
            risk, upper = berry_esseen.mean_bounds(network, examples, ranks, progress)
            passes, errors, seed, replayed, allowance = (
                0,
                0,
                None,
                False,
                berry_esseen.ROUNDING_ALLOWANCE,
            )
        else:
            seed = monte_carlo.fresh_seed(network, ranks) if seed is None else seed
            if passes is None:  # fixed before the draws that count
                rough = monte_carlo.pilot_risk(network, examples, seed, ranks)
                passes = _passes_for(
                    mc_error,
                    lambda n: bound_of(
                        monte_carlo_upper(round(rough * n * m), n * m, delta_mc, attempts)
                    ),
                    bound_of(rough),
                    monte_carlo.most_passes(network, m),
                )
            errors = monte_carlo.count_errors(network, examples, passes, seed, ranks, progress)
            risk, upper = (
                errors / (passes * m),
                monte_carlo_upper(errors, passes * m, delta_mc, attempts),
            )
            allowance = monte_carlo.tail_allowance(network)
            _drawn[hashes] += not replayed
            if not replayed and _drawn[hashes] > attempts:
                warnings.warn(
                    f"this is certificate number {_drawn[hashes]} for these weights and data. Each "
                    "holds alone, but the best of them does not: to pick one, pass attempts=",
                    RedrawWarning,
                    stacklevel=2,
                )

    upper = min(1.0, upper + allowance)
    bound = bound_of(upper)
    return Certificate(
        bound=bound,
        vote_bound=min(1.0, 2 * bound),
        confidence=1 - delta - delta_mc,
        method=method,
        empirical_risk=risk,
        empirical_upper=upper,
        kl=kl,
        examples=m,
        excluded=len(given) - m,
        passes=passes,
        draws=passes * m,
        errors=errors,
        allowance=allowance,
        delta=float(delta),
        delta_mc=delta_mc,
        prior_choices=choices,
        attempts=attempts,
        seed=seed,
        replayed=replayed,
        data_hash=hashes[1],
        weights_hash=hashes[0],
        versions={
            "widegauss": __version__,
            "torch": str(torch.__version__),
            "generator": str(GENERATOR_VERSION),
        },
    )


def evaluate(
    net: nn.Module, x: Any, y: Any = None, *, passes: int | None = None, seed: int | None = None
) -> float:
    """The stochastic network's error on the examples: a measurement, not a bound.

    By default there are enough passes for 200,000 draws, and at most 1,000.
    """
    network, ranks = as_network(net), Ranks.of_data(net)
    examples = as_examples(x, y, network.out_features, strict=False)
    passes = (
        min(1000, -(-200_000 // len(examples)))
        if passes is None
        else checks.whole("passes", passes)
    )
    with exact_evaluation(network):
        seed = monte_carlo.fresh_seed(network, ranks) if seed is None else seed
        return monte_carlo.count_errors(network, examples, passes, seed, ranks) / (
            passes * len(examples)
        )
