"""From data to a certificate in one call, with a prior that is learned or searched for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss.certificates import Certificate, certify, evaluate
from widegauss.certificates.certify import check_confidence
from widegauss.certificates.inequalities import pac_bayes_bound
from widegauss.data.examples import as_examples
from widegauss.data.split import random_split
from widegauss.nn.network import Network, as_network
from widegauss.training import History, fit, learn_prior, weights

Options = Mapping[str, Any] | None


@dataclass(frozen=True)
class Certified:
    net: Network
    certificate: Certificate
    history: History


def _with_defaults(function: Callable[..., Any], options: Options) -> dict[str, Any]:
    bound = inspect.signature(function).bind(None, None, **(options or {}))
    bound.apply_defaults()
    return bound.arguments


def _check_before_training(posterior: Options, certifying: Options) -> None:
    """A mistake in the options of a later stage should not cost the earlier ones."""
    checks.size("epochs", _with_defaults(fit, posterior)["epochs"], "epochs", 0)
    options = _with_defaults(certify, certifying)
    check_confidence(options["delta"], options["delta_mc"], options["method"])
    if options["passes"] is not None:
        checks.size("passes", options["passes"], "passes")


def learn_and_certify(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    prior: Options = None,
    posterior: Options = None,
    **certifying: Any,
) -> Certified:
    """`learn_prior` on one part of the data, then `fit` and `certify` on the other part only.

    `prior`, `posterior` and `certifying` are the options of those three. A `sample_weight` in
    either of the first two has one for each row given here.
    """
    _check_before_training(posterior, certifying)
    prior, posterior = dict(prior or {}), {"warmup_epochs": 0, **(posterior or {})}
    if posterior.get("sample_weight") is not None:
        count, split = len(as_examples(x, y)), _with_defaults(learn_prior, prior)
        _, rest = random_split(count, split["share"], split["seed"])
        posterior["sample_weight"] = weights.of_rows(posterior["sample_weight"], count, rest)
    history = fit(net, learn_prior(net, x, y, **prior), **posterior)
    return Certified(as_network(net), certify(net, x, y, **certifying), history)


def search_priors(
    make: Callable[..., Network],
    candidates: Sequence[Mapping[str, Any]],
    x: Any,
    y: Any = None,
    *,
    posterior: Options = None,
    prior_choices: int = 1,
    delta: float = 0.025,
    **certifying: Any,
) -> Certified:
    """Trains `make(**candidate)` for each candidate, and certifies the best, paying for them all.

    The list must be fixed before seeing the data; if it is one of several, give their number as
    `prior_choices`. The winner records the product, and its certificate uses fresh draws.
    """
    choices = checks.whole("the number of candidates", len(candidates)) * checks.whole(
        "prior_choices", prior_choices
    )
    _check_before_training(posterior, {"delta": delta, **certifying})
    best: tuple[float, Network, History] | None = None
    for candidate in candidates:
        net = make(**candidate)
        net.provenance.prior_choices *= choices
        given = as_examples(x, y, net.out_features)
        examples = net.prior.count(given, fresh=certifying.get("fresh", False)).examples
        history = fit(net, examples, **{"delta": delta, **(posterior or {})})
        with torch.no_grad():
            score = pac_bayes_bound(
                evaluate(net, examples),
                float(net.kl(torch.float64)),
                len(examples),
                delta,
                net.provenance.prior_choices,
            )
        if best is None or score < best[0]:
            best = score, net, history
    assert best is not None
    return Certified(best[1], certify(best[1], x, y, delta=delta, **certifying), best[2])
