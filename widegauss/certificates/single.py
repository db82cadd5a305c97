"""`certify_single` and `certify_held_out`: bounds for one ordinary, deterministic network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.certificates import redrawing
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.fixed import Classifier, counted_fields, wrong_rows
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.kinds import draw, grouped, held_out
from widegauss.certificates.sample import Sample, checked_names
from widegauss.certificates.stochastic import counted_sample, exact_kl
from widegauss.data.examples import Examples, as_examples
from widegauss.data.groups import GroupSplit, group_numbers
from widegauss.data.likeness import sample_sketches
from widegauss.nn.formats import format2
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network, as_network, unwrapped
from widegauss.nn.probes import Probes
from widegauss.nn.provenance import joined
from widegauss.nn.single import SingleNet

SINGLE_METHODS = ("auto", "draw", "held_out")


@dataclass(frozen=True)
class Single:
    net: SingleNet
    certificate: Certificate


def _record_every_row(single: SingleNet, sample: Sample) -> None:
    """A drawn network learned from the prior's rows, the posterior's, and those that picked it."""
    own, source = single.provenance, single.source.provenance
    own.seen = joined(joined(sample.given.row_keys, source.trained), source.seen)
    own.sketches = sample_sketches(sample.given)


def _single_for(network: Network, sample: Sample) -> SingleNet:
    first = network.place(sample.given[0][0])
    single = SingleNet(network, first.shape, first.dtype)
    Classifier(single).classes(sample.examples)
    return single


def _take_prior_means(single: SingleNet, sample: Sample) -> None:
    """They saw the prior's rows only. The counted ones are noted, as they may help to pick it."""
    held_out.set_prior_means(single)
    single.provenance.set_extra_state(single.source.provenance.get_extra_state())
    single.provenance.record_training(sample.examples)


def _with_certificate(single: SingleNet, certificate: Certificate) -> Single:
    single.certificate, single.probes = certificate, Probes.of(single)
    return Single(single, certificate)


def certify_single(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.035,
    method: str = "auto",
    candidates: int = 128,
    by_class: bool = False,
    fresh: bool = False,
    prior_choices: int = 1,
    attempts: int = 1,
    seed: int | None = None,
    class_names: Sequence[Any] | None = None,
    progress: bool = False,
) -> Single:
    """One deterministic network, and a bound at confidence 1 - delta that covers exactly it.

    "draw" keeps the best of `candidates` networks drawn from the posterior, under a PAC-Bayes
    bound. "held_out" takes the prior's means, which never saw the counted rows, under the binomial
    bound. "auto" holds out if the whole prior, its head too, was learned on recorded rows. Choose
    before seeing either result, or pay for both with `prior_choices`.

    `by_class` adds a bound for each class, all at the one confidence. The data and the other
    options are as in `certify`.
    """
    network, ranks = as_network(net), Ranks.of_data(net)
    delta, candidates = (
        checks.probability("delta", delta),
        checks.size("candidates", candidates, "candidates"),
    )
    choices = max(checks.whole("prior_choices", prior_choices), network.prior.choices)
    attempts, seed = checks.whole("attempts", attempts), redrawing.given_seed(seed)
    if checks.choice("method", method, SINGLE_METHODS) == "auto":
        method = "held_out" if network.prior.is_a_classifier else "draw"
    network.check_outputs()
    if network.shards.group is not None:
        raise TypeError("a single network lives in one process: pass the first one's net.whole()")
    names, given = checked_names(class_names, network.out_features, network), as_examples(x, y)

    with exact_evaluation(network):
        network.check_prior()
        sample = counted_sample(network, given, fresh=fresh)
        fields = {**sample.fields(network, fresh=fresh), "data_hash": given.sha256()}
        single = _single_for(network, sample)
        if method == "held_out":
            _take_prior_means(single, sample)
            fields["details"] = {"of": "prior"}
        else:
            exact_kl(network)  # refuses NaN
            if seed is None:
                redrawing.count_attempt(
                    (method, format2.weights_hash(network), fields["data_hash"]), attempts
                )
            key = redrawing.fresh_seed(network, ranks) if seed is None else seed
            cost = (delta, choices * attempts * candidates)
            kept = draw.best_candidate(single, sample.examples, key, candidates, cost, progress)
            _record_every_row(single, sample)
            fields |= {
                "kl": draw.set_candidate(single, key, kept),
                "allowance": draw.tail_allowance(network, candidates),
                "attempts": attempts,
                "seed": key,
                "replayed": seed is not None,
                "details": {"candidates": candidates, "candidate": kept},
            }
        fields |= counted_fields(single, sample, wrong_rows(single, sample), bound_classes=by_class)
    cert = Certificate.issue(
        method, delta=delta, prior_choices=choices, class_names=names, **fields
    )
    if method == "held_out":
        redrawing.count_model(sample.examples, cert.weights_hash, cert.errors, choices)
    return _with_certificate(single, cert)


def certify_group_split(
    network: Network,
    given: Examples,
    split: GroupSplit,
    *,
    delta: float,
    by_class: bool = False,
    prior_choices: int = 1,
    class_names: Sequence[Any] | None = None,
) -> Single:
    """`certify_single`'s hold-out bound, for a prior that was learned on whole groups of rows."""
    choices = max(prior_choices, network.prior.choices)
    with exact_evaluation(network):
        network.check_prior()
        sample = grouped.split_sample(network, given, split)
        single = _single_for(network, sample)
        _take_prior_means(single, sample)
        wrong = wrong_rows(single, sample)
        cert = Certificate.issue(
            "grouped",
            delta=delta,
            prior_choices=choices,
            class_names=checked_names(class_names, network.out_features, network),
            data_hash=given.sha256(),
            details={
                "split": {"share": float(split.share), "seed": split.seed},
                **grouped.details(sample, wrong, split.numbers),
            },
            **sample.fields(network, fresh=False),
            **counted_fields(single, sample, wrong, bound_classes=by_class),
        )
    redrawing.count_model(sample.examples, cert.weights_hash, cert.errors, choices)
    return _with_certificate(single, cert)


def certify_held_out(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.035,
    by_class: bool = False,
    fresh: bool = False,
    prior_choices: int = 1,
    class_names: Sequence[Any] | None = None,
    groups: Any = None,
) -> Certificate:
    """The exact binomial bound for any fixed module, in evaluation mode, on rows that it never saw.

    A single network refuses the rows that it learned from, and warns on others unless `fresh`. For
    any other module, that the rows are new is your word. If you keep the best of K models by their
    results on these rows, pass `prior_choices=K`.

    `groups` names each row's group, such as its patient. The groups are then the independent
    examples: each counts once, by its mean error, and none may be one that the model learned from.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")
    if any(gaussians(model := unwrapped(model))):
        raise TypeError(
            "model is stochastic, but a hold-out bound needs a fixed one: use certify, or "
            "certify_single's network"
        )
    delta, choices = (
        checks.probability("delta", delta),
        checks.whole("prior_choices", prior_choices),
    )
    given = as_examples(x, y)
    numbers = None if groups is None else group_numbers(groups, len(given))
    with exact_evaluation(model), torch.random.fork_rng([]):
        sample = held_out.new_sample(model, given, fresh=fresh, groups=numbers)
        names, wrong = checked_names(class_names, sample.classes, model), wrong_rows(model, sample)
        cert = Certificate.issue(
            "held_out" if numbers is None else "grouped",
            delta=delta,
            prior_choices=max(choices, held_out.least_choices(model, sample, fresh=fresh)),
            class_names=names,
            data_hash=given.sha256(),
            details={} if numbers is None else grouped.details(sample, wrong, numbers),
            # For a module that records no rows, this call is itself the user's word.
            **sample.fields(model, fresh=fresh or not held_out.records_rows(model)),
            **counted_fields(model, sample, wrong, bound_classes=by_class),
        )
    redrawing.count_model(sample.examples, cert.weights_hash, cert.errors, cert.prior_choices)
    return cert
