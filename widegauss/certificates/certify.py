"""The functions that issue certificates, the one driver behind them, and `evaluate`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.certificates import redrawing, wording
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.kind import Kind, Request
from widegauss.certificates.kinds import monte_carlo, threshold
from widegauss.certificates.sample import checked_names, own_names
from widegauss.certificates.stochastic import StochasticKind
from widegauss.data.examples import as_examples
from widegauss.data.split import group_numbers
from widegauss.data.tensors import REAL_OR_LABELS
from widegauss.losses import ERROR, Loss, Outside, as_loss
from widegauss.nn.base import finite
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import as_network, unwrapped
from widegauss.nn.single import Probes, SingleNet
from widegauss.nn.threshold import ThresholdRule

METHODS = ("monte_carlo", "berry_esseen")
SINGLE_METHODS = ("auto", "draw", "held_out")


@dataclass(frozen=True)
class Single:
    """A deterministic network, and the certificate that covers it."""

    net: Any  # a SingleNet, or from `certify_threshold` a ThresholdRule
    certificate: Certificate


def issue(method: str, request: Request) -> tuple[Any, Certificate]:
    """The model that the certificate covers, and the certificate."""
    kind, given = Kind.of(method), request.model
    with exact_evaluation(given), torch.random.fork_rng([]):
        sample = kind.sample(request)
        names = checked_names(request.class_names, sample.classes, given)
        audited = sample.audited_fields(
            given,
            request.groups,
            fresh=request.fresh,
            assume_independent=request.assume_independent,
        )
        model, measured = kind.measure(request, sample)
    asked = {"delta": request.delta, "class_names": names, "data_hash": request.data_hash}
    cert = Certificate.issue(method, **asked | audited | measured)
    if cert.unpaid_models:
        warnings.warn(wording.unpaid_models(cert), redrawing.RedrawWarning, stacklevel=3)
    if isinstance(model, SingleNet) and model is not given:
        model.certificate, model.probes = cert, Probes.of(model)
    if isinstance(model, ThresholdRule):
        model.certificate = cert
    return model, cert


def check_confidence(delta: float, delta_mc: float, method: str, loss: Loss | None = None) -> float:
    """The delta_mc that `method` spends."""
    if as_loss(loss) != ERROR and method == "berry_esseen":
        raise ValueError('method="berry_esseen" bounds the error alone: use "monte_carlo"')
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
    assume_independent: bool = False,
    loss: Loss | None = None,
) -> Certificate:
    """A bound on the true error of a stochastic network, at confidence 1 - delta - delta_mc.

    Under DistributedDataParallel, or with a process `group`, every process passes all the data and
    takes its share of the rows.

    Args:
        net: a `WideNet`, a `DeepNet`, or an `nn.Sequential` that ends in a head.
        x, y: inputs [rows, ...] and integer labels [rows], as tensors, arrays or frames; or `x` is
            a Dataset or a DataLoader. They must be an independent sample, on which the posterior
            may have been trained. Rows that a learned prior saw are left out.
        delta: the chance that the PAC-Bayes bound fails.
        delta_mc: the chance that the estimate of the empirical risk fails.
        method: "monte_carlo" draws the real network. "berry_esseen" draws nothing, and spends no
            `delta_mc`.
        prior_choices: the size of the family, fixed before seeing the data, that the prior came
            from. The network's own record counts if it is larger.
        mc_error: about how much the sampling may add to the bound, within a limit on work.
        passes: draws for each row, in place of `mc_error`.
        attempts: to keep the best of several certificates, give their number in each call.
            Beyond that many, a repeat on the same weights and rows gets the same draws.
        seed: for replay only.
        group: a process group of torch.distributed.
        progress: whether to show a progress bar.
        fresh: declares that the rows are new, though some may happen to equal seen ones. Without
            it, rows that are neither the prior's sample nor its held-out part are refused.
        class_names: one for each class, for the certificate's text.
        assume_independent: declares the rows an independent sample, which the certificate states.
            Without it, rows that seem to depend on each other are refused, as is a part of those
            that `fit` trained on.
        loss: one of `widegauss.losses`, chosen beforehand, to bound in place of the error. For a
            regression, `y` is real: [rows] or [rows, outputs].

    Returns:
        The `Certificate`.
    """
    network, loss = as_network(net), as_loss(loss)
    spent = check_confidence(delta, delta_mc, method, loss)
    request = Request(
        network,
        as_examples(x, y, loss.targets(network.out_features)),
        delta,
        prior_choices=prior_choices,
        fresh=fresh,
        assume_independent=assume_independent,
        class_names=class_names,
        attempts=attempts,
        seed=seed,
        delta_mc=spent,
        mc_error=mc_error,
        passes=passes,
        ranks=Ranks.of_data(net) if group is None else Ranks(group, network.device),
        progress=progress,
        loss=loss,
    )
    return issue(method, request)[1]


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
    assume_independent: bool = False,
    loss: Loss | None = None,
) -> Single:
    """One deterministic network, and a bound at confidence 1 - delta that covers exactly it.

    Choose the method before seeing either result, or pay for both with `prior_choices`.

    Args:
        net, x, y: a stochastic network and its sample, as in `certify`.
        delta: the chance that the bound fails.
        method: "draw" keeps the best of `candidates` networks drawn from the posterior, under a
            PAC-Bayes bound. "held_out" takes the prior's means, which never saw the counted rows,
            under the binomial bound. "auto" holds out if the whole prior, its head too, was learned
            on recorded rows.
        candidates: how many networks "draw" tries.
        by_class: adds a bound for each class, all at the one confidence.
        fresh, prior_choices, attempts, seed, class_names, progress: as in `certify`.
        assume_independent, loss: as in `certify`.

    Returns:
        A `Single`, with the deterministic `net` and its `certificate`.
    """
    network, loss = as_network(net), as_loss(loss)
    if checks.choice("method", method, SINGLE_METHODS) == "auto":
        method = "held_out" if network.prior.is_a_classifier else "draw"
    if network.shards.group is not None:
        raise TypeError("a single network lives in one process: pass the first one's net.whole()")
    request = Request(
        network,
        as_examples(x, y, loss.targets(network.out_features)),
        delta,
        prior_choices=prior_choices,
        fresh=fresh,
        assume_independent=assume_independent,
        class_names=class_names,
        by_class=by_class,
        attempts=attempts,
        seed=seed,
        candidates=candidates,
        ranks=Ranks.of_data(net),
        progress=progress,
        loss=loss,
    )
    return Single(*issue(method, request))


def _fixed(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")
    if any(gaussians(model := unwrapped(model))):
        raise TypeError(
            "model is stochastic, but a hold-out bound needs a fixed one: use certify, or "
            "certify_single's network"
        )
    return model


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
    assume_independent: bool = False,
    loss: Loss | None = None,
) -> Certificate:
    """A hold-out bound for any fixed module, in evaluation mode, on rows that are new to it.

    A single network refuses the rows that it learned from, and needs `fresh` for any but its
    held-out ones. For any other module, that the rows are new is your word.

    Args:
        model: a module from inputs [rows, ...] to logits [rows, classes], or to one logit.
        x, y: the examples, as in `certify`.
        delta: the chance that the bound fails.
        by_class: adds a bound for each class, all at the one confidence.
        fresh, class_names, assume_independent, loss: as in `certify`.
        prior_choices: K, if you keep the best of K models by their results on these rows.
        groups: [rows], naming each row's group, such as its patient. The groups are then the
            independent examples: each counts once, by its mean error, and none may be one that
            the model learned from.

    Returns:
        The `Certificate`.
    """
    model, loss = _fixed(model), as_loss(loss)
    given = as_examples(x, y, None if loss.has_classes else REAL_OR_LABELS)
    if isinstance(loss, Outside):
        given = given.as_real()
    request = Request(
        model,
        given,
        delta,
        prior_choices=prior_choices,
        fresh=fresh,
        assume_independent=assume_independent,
        class_names=class_names,
        by_class=by_class,
        groups=None if groups is None else group_numbers(groups, len(given)),
        loss=loss,
    )
    return issue("held_out" if groups is None else "grouped", request)[1]


def certify_threshold(
    model: nn.Module,
    x: Any,
    y: Any,
    rate: str,
    *,
    at_most: float = 0.02,
    positive: int = 1,
    delta: float = 0.035,
    fresh: bool = False,
    prior_choices: int = 1,
    class_names: Sequence[Any] | None = None,
    assume_independent: bool = False,
) -> Single:
    """The loosest threshold on a fixed model's score that keeps a rate at most `at_most`.

    Args:
        model, x, y: as in `certify_held_out`. With a Dataset, `y` is None.
        rate: "false_positive", the share that is flagged of the examples not of class `positive`;
            "false_negative", the share of that class that is missed; "false_discovery", the share
            of the flagged that are not of it; or "selective_error", the error on the examples on
            which the rule does not abstain.
        at_most: the level, which like the rate must be chosen beforehand.
        positive: the class that is flagged against the rest.
        delta, fresh, prior_choices, class_names, assume_independent: as in `certify_held_out`.

    Returns:
        A `Single`. Its `net` gives 1 or 0 for each row; for "selective_error" the class, or -1 to
        abstain. Its `certificate` has the threshold and what was measured in `details`.

    Raises:
        ValueError: if no threshold can be certified. It says about how many rows would do.
    """
    abstains = checks.choice("rate", rate, threshold.RATES) == "selective_error"
    flagged = None if abstains else checks.integer("positive", positive, 0)
    request = Request(
        _fixed(model),
        as_examples(x, y),
        delta,
        prior_choices=prior_choices,
        fresh=fresh,
        assume_independent=assume_independent,
        class_names=(own_names(model) or None) if class_names is None else class_names,
        cap=(rate, checks.probability("at_most", at_most), flagged),
    )
    return Single(*issue("threshold", request))


def evaluate(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    passes: int | None = None,
    seed: int | None = None,
    loss: Loss | None = None,
) -> float:
    """The error of a stochastic or a single network on the examples: a measurement, not a bound.

    Args:
        net: the network.
        x, y: the examples, as in `certify`. A DataLoader gives the rows of one pass of its sampler.
        passes: draws for each row. By default enough for 200,000 draws, and at most 1,000.
        seed: fixes the draws.
        loss: as in `certify`.

    Returns:
        The share of the draws that err, or their mean `loss`.
    """
    loss = as_loss(loss)
    if isinstance(single := unwrapped(net), SingleNet):
        examples = as_examples(x, y, loss.targets(single.out_features), strict=False)
        with exact_evaluation(single):
            total = sum(_summed_loss(single, loss, x, y) for _, x, y in examples.batches())
        return total / len(examples) * loss.high
    network, ranks = as_network(net), Ranks.of_data(net)
    examples = as_examples(x, y, loss.targets(network.out_features), strict=False)
    if passes is None:
        passes = min(1000, -(-200_000 // len(examples)))
    passes = checks.size("passes", passes, "passes")
    with exact_evaluation(network):
        seed = redrawing.fresh_seed(network, ranks) if seed is None else seed
        return monte_carlo.mean_share(network, examples, loss, passes, seed, ranks) * loss.high


def _summed_loss(single: SingleNet, loss: Loss, x: Tensor, y: Tensor) -> float:
    if loss == ERROR:  # a tie goes as it does in `predict`
        return float((single.predict(x).cpu() != y.cpu()).sum())
    outputs = finite(single(single.checked_rows(x)))
    return float(loss.shares(outputs[:, None], y, outputs.new_zeros(1, 1)).sum())
