"""Checks a certificate against its model and its data."""

import math
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.certificates import berry_esseen, monte_carlo
from widegauss.certificates.certificate import Certificate, monte_carlo_upper, pac_bayes_bound
from widegauss.certificates.certify import check_confidence, check_rows_are_separate, exact_kl
from widegauss.certificates.precision import exact_evaluation
from widegauss.data.examples import Examples, as_examples
from widegauss.nn.description import weights_hash
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network, as_network
from widegauss.nn.wide import WideNet
from widegauss.ops.kl_inverse import kl_interval

_LEVEL = 1e-9


class VerificationError(ValueError):
    """A certificate does not hold for this model and data. The message names the cause."""


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise VerificationError(cause)


def _close(recorded: float, found: float, tolerance: float = 1e-12) -> bool:
    return math.isclose(recorded, found, rel_tol=tolerance, abs_tol=tolerance)


def _check_arithmetic(cert: Certificate) -> None:
    try:
        spent = check_confidence(cert.delta, cert.delta_mc, cert.method)
        for name in ("examples", "prior_choices", "attempts"):
            checks.whole(name, getattr(cert, name))
        bound = pac_bayes_bound(
            cert.empirical_upper, cert.kl, cert.examples, cert.delta, cert.prior_choices
        )
    except ValueError as error:
        raise VerificationError(f"the certificate was changed: {error}") from None
    _require(
        _close(cert.confidence, 1 - cert.delta - spent),
        "the confidence was changed: it is not 1 - delta - delta_mc",
    )
    if cert.method == "monte_carlo":
        counts = 0 <= cert.errors <= cert.draws and 0 < cert.draws == cert.passes * cert.examples
        _require(
            counts and _close(cert.empirical_risk, cert.errors / cert.draws),
            "the empirical risk or its counts were changed",
        )
        upper = min(
            1.0,
            monte_carlo_upper(cert.errors, cert.draws, cert.delta_mc, cert.attempts)
            + cert.allowance,
        )
        _require(
            _close(cert.empirical_upper, upper),
            f"empirical_upper was changed: the counts give {upper:.6f}",
        )
    _require(
        _close(cert.bound, bound),
        f"the bound was changed: it is {cert.bound:.6f}, but the recorded figures give {bound:.6f}",
    )
    _require(
        _close(cert.vote_bound, min(1.0, 2 * bound)),
        "vote_bound was changed: it is not twice the bound",
    )


def _check_prior(net: Network) -> str:
    try:
        net.check_prior()
    except ValueError as error:
        raise VerificationError(str(error)) from None
    if len(net.provenance.seen):
        return f"the prior is as sealed, and declares {len(net.provenance.seen):,} rows seen"
    if not isinstance(net, WideNet):
        return "the prior is as sealed, and declares no rows seen"
    _require(
        net.scaler is None,
        "the prior was changed: it has a scaler, but names no rows that it was fitted on",
    )
    for found, drawn in zip(gaussians(net), gaussians(WideNet(**net.settings())), strict=True):
        for name in ("prior_mean", "prior_std"):
            same = torch.allclose(
                getattr(found, name).cpu().float(),
                getattr(drawn, name).cpu().float(),
                rtol=1e-6,
                atol=1e-9,
            )
            _require(
                same, "the prior was changed: it is not the one that its seed and settings give"
            )
    return "the prior is the one that its seed gives"


def _check_risk(cert: Certificate, net: Network, examples: Examples, progress: bool) -> str:
    if cert.method == "berry_esseen":
        upper = min(
            1.0,
            berry_esseen.mean_bounds(net, examples, Ranks(), progress)[1]
            + berry_esseen.ROUNDING_ALLOWANCE,
        )
        # A feature map or a body in float32 rounds differently on another CPU.
        tolerance = 1e-11 if net.features is None and net.body is None else 1e-6
        _require(
            cert.empirical_upper >= upper - tolerance,
            f"empirical_upper was changed: the model gives {upper:.6f}",
        )
        return "the Berry-Esseen bound on the empirical risk holds"
    _require(
        cert.allowance >= monte_carlo.tail_allowance(net),
        "the allowance for the generator's tails was changed",
    )
    passes = min(cert.passes, monte_carlo.most_passes(net, len(examples)))
    draws = passes * len(examples)
    fresh = (
        monte_carlo.count_errors(
            net, examples, passes, monte_carlo.fresh_seed(net, Ranks()), Ranks(), progress
        )
        / draws
    )
    (low, high), (fresh_low, fresh_high) = (
        kl_interval(risk, math.log(2 / _LEVEL) / n)
        for risk, n in ((cert.empirical_risk, cert.draws), (fresh, draws))
    )
    comparison = (
        f"{draws:,} fresh draws give {fresh:.5f}, against the recorded {cert.empirical_risk:.5f}"
    )
    _require(
        fresh_low <= high and low <= fresh_high, f"the empirical risk was changed: {comparison}"
    )
    return comparison


def verify(
    cert: Certificate, net: nn.Module, x: Any, y: Any = None, *, progress: bool = False
) -> list[str]:
    """Redoes all that `cert` rests on, and lists what held. Raises VerificationError otherwise.

    Fresh draws fail it only if their interval and the recorded one, each at level 1e-9, are
    disjoint. It never changes a bound.
    """
    network = as_network(net)
    _check_arithmetic(cert)
    given = as_examples(x, y)
    _require(
        given.sha256() == cert.data_hash,
        "the data was changed: its hash is not the certified data's",
    )
    with exact_evaluation(network):
        prior = _check_prior(network)
        _require(
            weights_hash(network) == cert.weights_hash,
            "the weights were changed: their hash is not the certified model's",
        )
        _require(
            cert.prior_choices >= network.provenance.prior_choices,
            "prior_choices was changed: the model declares more",
        )
        examples = network.provenance.unseen(as_examples(given, None, network.out_features))
        counted = (cert.examples, cert.excluded) == (len(examples), len(given) - len(examples))
        _require(counted, f"the number of examples was changed: {len(examples):,} can be counted")
        kl = exact_kl(network)
        # A learned deviation goes through a float32 exp, whose last bit differs between CPUs.
        learned = any(tensor.log_std_ratio is not None for tensor in gaussians(network))
        _require(
            _close(cert.kl, kl, 1e-6 if learned else 1e-10),
            f"the KL was changed: the model's is {kl:.4f}",
        )
        check_rows_are_separate(network, examples)
        risk = _check_risk(cert, network, examples, progress)
    return [
        "the bound follows from the recorded figures",
        "the hashes of the data and the weights match",
        prior,
        f"the KL is {kl:,.1f}, on {len(examples):,} examples",
        risk,
    ]
