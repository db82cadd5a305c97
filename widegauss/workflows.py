"""From data to a certificate: split, learn a prior, fit and certify.

`run_pipeline` serves `learn_and_certify`, the recipes and the estimator alike.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss.audit import audit
from widegauss.certificates import Certificate, certify, evaluate
from widegauss.certificates.certify import Single, certify_single, check_confidence, issue
from widegauss.certificates.inequalities import pac_bayes_bound
from widegauss.certificates.kind import Request, declaration
from widegauss.certificates.stochastic import counted_sample
from widegauss.data.examples import Examples, as_examples
from widegauss.data.split import Split
from widegauss.losses import Loss, as_loss
from widegauss.nn.network import Network, as_network
from widegauss.nn.single import SingleNet
from widegauss.training import History, fit, weights
from widegauss.training.priors import learn_means, untrained

Options = Mapping[str, Any] | None


@dataclass(frozen=True)
class Certified:
    """A trained network, its certificate, and the `history` of `fit`."""

    net: Network
    certificate: Certificate
    history: History
    single: SingleNet | None = None  # what the certificate covers, if it is a single network's
    prior_history: History = field(default_factory=list)


@dataclass(frozen=True)
class LearnedPrior:
    """How to make a network whose prior is learned on one part of the rows."""

    split: Split
    # From the prior's rows, the rest and `sample_weight=`, to the network and its history.
    learn: Callable[..., tuple[nn.Module, History]]
    sample_weight: Any = None  # one for each row of the whole sample
    column_names: Sequence[str] | None = None  # of a table, for a refusal that names one


def _certify_single(
    net: nn.Module, examples: Examples, split: Split | None, **options: Any
) -> Single:
    if split is None or split.groups is None:
        return certify_single(net, examples, **options)
    return Single(
        *issue("grouped", Request(net, examples, groups=split.groups, split=split, **options))
    )


def _declared(certifying: Mapping[str, Any], name: str) -> bool:
    return declaration(name, certifying.get(name, False))


def _refuse_dependent_rows(prior: nn.Module | LearnedPrior, examples: Examples) -> None:
    """Refuses before any training what the certificate would refuse after it."""
    if isinstance(prior, LearnedPrior):
        audit(examples, prior.column_names, prior.split.groups).refuse()
    else:
        audit(examples).refuse()


def run_pipeline(
    prior: nn.Module | LearnedPrior,
    examples: Examples,
    posterior: Options,
    certifying: Mapping[str, Any],
    *,
    single: bool = False,
    after_training: Callable[[nn.Module], object] | None = None,
) -> Certified:
    """Learns the prior if need be, and then fits and certifies on the rows that it did not see.

    Args:
        prior: a network at its prior, or how to learn one.
        examples: the whole sample.
        posterior: the options of `fit`, or None to train no posterior.
        certifying: the options of `certify`, or with `single` those of `certify_single`.
        after_training: gets the network before it is certified.
    """
    if not _declared(certifying, "assume_independent"):
        _refuse_dependent_rows(prior, examples)
    counted, split, prior_history = examples, None, History()
    if isinstance(prior, LearnedPrior):
        split, count = prior.split, len(examples)
        prior_rows, rest = split.rows(count)
        counted = examples.subset(rest)
        if posterior is not None:
            weight = weights.of_rows(posterior.get("sample_weight"), count, rest)
            posterior = {"warmup_epochs": 0, **posterior, "sample_weight": weight}
        weight = weights.of_rows(prior.sample_weight, count, prior_rows)
        net, prior_history = prior.learn(examples.subset(prior_rows), counted, sample_weight=weight)
    else:
        net = prior
    history = [] if posterior is None else fit(net, counted, **posterior)
    if after_training is not None:
        after_training(net)
    if not single:
        cert = certify(net, examples, **certifying)
        return Certified(as_network(net), cert, history, None, prior_history)
    result = _certify_single(net, examples, split, **certifying)
    return Certified(as_network(net), result.certificate, history, result.net, prior_history)


def learned_means(
    net: nn.Module, *, share: float = 0.5, seed: int = 0, sample_weight: Any = None, **options: Any
) -> LearnedPrior:
    """What `learn_prior` does with these options."""
    learn = partial(learn_means, net, seed=seed, **options)
    return LearnedPrior(Split(share, seed), learn, sample_weight)


def _training_on(loss: Loss, options: Options) -> dict[str, Any]:
    return {"loss": loss if loss.trainable else None, **(options or {})}


def _with_defaults(function: Callable[..., Any], options: Options) -> dict[str, Any]:
    bound = inspect.signature(function).bind(None, None, **(options or {}))
    bound.apply_defaults()
    return bound.arguments


def _check_before_training(posterior: Options, certifying: Options) -> None:
    """A mistake in the options of a later stage should not cost the earlier ones."""
    checks.size("epochs", _with_defaults(fit, posterior)["epochs"], "epochs", 0)
    options = _with_defaults(certify, certifying)
    check_confidence(options["delta"], options["delta_mc"], options["method"], options["loss"])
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

    Args:
        net: an untrained `WideNet` or `DeepNet`. It is trained in place.
        x, y: the whole sample, as in `certify`.
        prior, posterior: the options of `learn_prior` and of `fit`. A `sample_weight` in either has
            one for each row given here.
        certifying: the options of `certify`. Training is on its `loss` too, where `fit` can be.

    Returns:
        A `Certified`, with the `net`, its `certificate` and the `history` of `fit`.
    """
    _check_before_training(posterior, certifying)
    loss = as_loss(certifying.get("loss"))
    examples = as_examples(x, y, loss.targets(untrained(net).out_features))
    learned = learned_means(net, **_training_on(loss, prior))
    return run_pipeline(learned, examples, _training_on(loss, posterior), certifying)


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
    """Trains a network for each candidate prior, and certifies the best, paying for them all.

    Args:
        make: `make(**candidate)` gives an untrained network.
        candidates: dictionaries of its arguments. The list must be fixed before seeing the data.
        x, y: the sample, as in `certify`.
        posterior: the options of `fit`.
        prior_choices: if the list is one of several, their number. The winner records the product.
        delta, certifying: the options of `certify`, which uses fresh draws.

    Returns:
        The `Certified` of the best candidate.
    """
    choices = checks.integer("the number of candidates", len(candidates)) * checks.integer(
        "prior_choices", prior_choices
    )
    _check_before_training(posterior, {"delta": delta, **certifying})
    declared = {name: _declared(certifying, name) for name in ("fresh", "assume_independent")}
    loss = as_loss(certifying.get("loss"))
    best: tuple[float, Network, History] | None = None
    for candidate in candidates:
        net = make(**candidate)
        net.provenance.prior_choices *= choices
        given = as_examples(x, y, loss.targets(net.out_features))
        sample = counted_sample(net, given, loss, fresh=declared["fresh"])
        sample.audited_fields(net, None, **declared)  # refuses now, and not after the training
        examples = sample.examples
        history = fit(net, examples, **{"delta": delta, **_training_on(loss, posterior)})
        with torch.no_grad():
            score = pac_bayes_bound(
                evaluate(net, examples, loss=loss) / loss.high,
                float(net.kl(torch.float64)),
                len(examples),
                delta,
                net.provenance.prior_choices,
            )
        if best is None or score < best[0]:
            best = score, net, history
    assert best is not None
    return Certified(best[1], certify(best[1], x, y, delta=delta, **certifying), best[2])
