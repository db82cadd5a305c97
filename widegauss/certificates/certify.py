"""`certify` and `evaluate`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.certificates import redrawing
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.inequalities import monte_carlo_upper, pac_bayes_bound
from widegauss.certificates.kind import Kind
from widegauss.certificates.kinds import berry_esseen, monte_carlo
from widegauss.certificates.sample import checked_names
from widegauss.certificates.stochastic import StochasticKind, counted_sample, exact_kl
from widegauss.data.examples import as_examples
from widegauss.nn.formats import format2
from widegauss.nn.network import as_network, unwrapped
from widegauss.nn.single import SingleNet

METHODS = ("monte_carlo", "berry_esseen")


def check_confidence(delta: float, delta_mc: float, method: str) -> float:
    """The delta_mc that `method` spends."""
    kind = Kind.of(checks.choice("method", method, METHODS))
    assert isinstance(kind, StochasticKind)
    return kind.check_confidence(delta, delta_mc)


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
    fresh: bool = False,
    class_names: Sequence[Any] | None = None,
) -> Certificate:
    """A bound on the true error of the stochastic network, at confidence 1 - delta - delta_mc.

    `x`, `y` are tensors, arrays or frames, or `x` is a Dataset or a DataLoader. They must be an
    independent sample; the posterior may have been trained on it. Rows that a learned prior saw are
    left out. If they are not found, and these are not the recorded held-out part, it warns: `fresh`
    declares that the rows are new, though some may happen to equal seen ones.

    `prior_choices` is the size of the family, fixed before seeing the data, that the prior came
    from; the network's own record counts if it is larger. "monte_carlo" draws the real network
    until that adds about `mc_error` to the bound (within a limit on work), or for `passes` passes.
    To keep the best of several such certificates, give their number as `attempts` in each call.
    A `seed` is for replay only. "berry_esseen" draws nothing, and spends no `delta_mc`.

    Under DistributedDataParallel, or with a process `group`, every process passes all the data and
    takes its share of the rows.
    """
    network = as_network(net)
    ranks = Ranks.of_data(net) if group is None else Ranks(group, network.device)
    delta_mc = check_confidence(delta, delta_mc, method)
    choices = max(checks.whole("prior_choices", prior_choices), network.prior.choices)
    checks.probability("mc_error", mc_error)
    attempts, seed = checks.whole("attempts", attempts), redrawing.given_seed(seed)
    passes = None if passes is None else checks.size("passes", passes, "passes")
    network.check_outputs()
    names = checked_names(class_names, network.out_features, network)
    given = as_examples(x, y, network.out_features)

    with exact_evaluation(network):
        network.check_prior()
        whole = network.whole()
        weights_hash = network.shards.gather("" if whole is None else format2.weights_hash(whole))[
            0
        ]
        hashes = (weights_hash, given.sha256())
        settings = (delta, delta_mc, method, choices, mc_error, passes, attempts, seed, fresh)
        for processes in (ranks, network.shards):
            processes.agree("weights, data or settings", (hashes, settings))
        kl = exact_kl(network)
        sample = counted_sample(network, given, fresh=fresh)
        fields, m = sample.fields(network, fresh=fresh), len(sample.examples)

        if method == "berry_esseen":
            fields |= berry_esseen.measure(network, sample, ranks, progress)
        else:
            key = redrawing.fresh_seed(network, ranks) if seed is None else seed
            if passes is None:  # fixed before the draws that count
                rough = monte_carlo.pilot_risk(network, sample.examples, key, ranks)
                exact = pac_bayes_bound(rough, kl, m, delta, choices)

                def slack_after(n: int) -> float:
                    upper = monte_carlo_upper(round(rough * n * m), n * m, delta_mc, attempts)
                    return pac_bayes_bound(upper, kl, m, delta, choices) - exact

                passes = monte_carlo.passes_for(
                    mc_error, slack_after, monte_carlo.most_passes(network, m)
                )
            fields |= monte_carlo.measure(network, sample, passes, key, ranks, progress)
            fields |= {"seed": key, "replayed": seed is not None}
            if seed is None:
                redrawing.count_attempt((method, *hashes), attempts)

    return Certificate.issue(
        method,
        kl=kl,
        delta=float(delta),
        delta_mc=delta_mc,
        prior_choices=choices,
        attempts=attempts,
        weights_hash=hashes[0],
        data_hash=hashes[1],
        class_names=names,
        **fields,
    )


def evaluate(
    net: nn.Module, x: Any, y: Any = None, *, passes: int | None = None, seed: int | None = None
) -> float:
    """The error of a stochastic or a single network on the examples: a measurement, not a bound.

    By default there are enough passes for 200,000 draws, and at most 1,000. A DataLoader gives the
    rows of one pass of its sampler.
    """
    if isinstance(single := unwrapped(net), SingleNet):
        examples = as_examples(x, y, single.out_features, strict=False)
        with exact_evaluation(single):
            errors = sum(
                int((single.predict(x).cpu() != y.cpu()).sum()) for _, x, y in examples.batches()
            )
        return errors / len(examples)
    network, ranks = as_network(net), Ranks.of_data(net)
    examples = as_examples(x, y, network.out_features, strict=False)
    if passes is None:
        passes = min(1000, -(-200_000 // len(examples)))
    draws = checks.size("passes", passes, "passes") * len(examples)
    with exact_evaluation(network):
        seed = redrawing.fresh_seed(network, ranks) if seed is None else seed
        return monte_carlo.count_errors(network, examples, passes, seed, ranks) / draws
