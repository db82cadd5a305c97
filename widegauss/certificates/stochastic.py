"""What the certificates of a stochastic network share: PAC-Bayes-kl, given an empirical risk."""

import math
from typing import Any

import torch
from torch import nn

from widegauss._migrations import old_files
from widegauss._utils import checks
from widegauss._utils.text import percent, rounded_up
from widegauss.certificates.guards import check_network, exact_evaluation
from widegauss.certificates.inequalities import pac_bayes_bound
from widegauss.certificates.kind import Figures, Kind, Request
from widegauss.certificates.record import Record, VerificationError, close, require
from widegauss.certificates.redrawing import count_tried, prior_identity
from widegauss.certificates.sample import Sample
from widegauss.data.examples import Examples, as_examples
from widegauss.losses import Loss
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network, as_network
from widegauss.nn.wide import WideNet

_SHARED_OPTIONS = (
    "delta", "delta_mc", "mc_error", "passes", "attempts", "seed", "fresh", "assume_independent",
)  # fmt: skip


def exact_kl(net: Network) -> float:
    """In float64, rounded up."""
    kl = float(net.kl(torch.float64))
    if not 0 <= kl < math.inf:
        raise ValueError(
            f"the KL is {kl}: the weights hold NaN or infinity, or a deviation is zero"
        )
    return kl * (1 + 1e-10)


def counted_sample(net: Network, given: Examples, loss: Loss, *, fresh: bool) -> Sample:
    """The rows that the prior did not see, once the network has passed its guards."""
    given = as_examples(given, None, loss.targets(net.out_features))
    counted = net.prior.count(given, fresh=fresh)
    check_network(net, counted.examples)
    return Sample(given, counted, net.out_features, loss, declared=fresh, compared=(counted,))


def redo_prior(net: Network) -> str:
    try:
        net.check_prior()
    except ValueError as error:
        raise VerificationError(str(error)) from None
    if net.prior.saw_rows:
        return f"the prior is as sealed, and declares {len(net.provenance.rows.seen):,} rows seen"
    if not isinstance(net, WideNet):
        return "the prior is as sealed, and declares no rows seen"
    require(
        net.scaler is None,
        "the prior was changed: it has a scaler, but names no rows that it was fitted on",
    )
    for found, drawn in zip(gaussians(net), gaussians(WideNet(**net.settings())), strict=True):
        for name in ("prior_mean", "prior_std"):
            recorded, again = (getattr(tensor, name).cpu().float() for tensor in (found, drawn))
            require(
                torch.allclose(recorded, again, rtol=1e-6, atol=1e-9),
                "the prior was changed: it is not the one that its seed and settings give",
            )
    return "the prior is the one that its seed gives"


def redo_sample(cert: Record, net: Network, request: Request) -> Sample:
    require(
        cert.prior_choices >= net.prior.choices,
        "prior_choices was changed: the model declares more",
    )
    sample = counted_sample(net, request.examples, request.loss, fresh=request.fresh)
    sample.require_as_in(cert)
    return sample


class StochasticKind(Kind):
    """A subclass says how the empirical risk is bounded."""

    def spent(self, delta_mc: float) -> float:
        """The part of the confidence that bounding the empirical risk costs."""
        raise NotImplementedError

    def measure_risk(self, request: Request, sample: Sample, kl: float) -> dict[str, Any]:
        """The fields that come from running the network on the sample."""
        raise NotImplementedError

    def empirical(self, cert: Figures) -> dict[str, Any]:
        """Those of `empirical_risk` and `empirical_upper` that follow from other fields."""
        return {}

    def how(self, cert: Record) -> str:
        """How the empirical risk was found, in a few words."""
        raise NotImplementedError

    def redo_risk(self, cert: Record, net: Network, sample: Sample, progress: bool) -> str:
        raise NotImplementedError

    def check_confidence(self, delta: float, delta_mc: float) -> float:
        """Returns `spent`."""
        total = checks.probability("delta", delta) + (spent := self.spent(delta_mc))
        if total >= 1:
            raise ValueError(f"delta + delta_mc is {total:g}, which leaves no confidence")
        return spent

    def sample(self, request: Request) -> Sample:
        net = request.model
        net.check_prior()
        options = [getattr(request, name) for name in _SHARED_OPTIONS]
        shared = (request.network_hash, request.data_hash, request.network_choices, self.method)
        for processes in (request.ranks, net.shards):
            processes.agree("weights, data or settings", (*shared, *options, request.loss.spec()))
        exact_kl(net)  # refuses NaN
        return counted_sample(net, request.examples, request.loss, fresh=request.fresh)

    def measure(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        net, kl = request.model, exact_kl(request.model)
        measured = self.measure_risk(request, sample, kl)
        tried = count_tried(
            (sample.given, sample.examples), prior_identity(net), None, sample.loss.spec()
        )
        tried = max(net.shards.gather(max(request.ranks.gather(tried))))
        return net, {
            "unpaid_models": max(0, tried - request.network_choices),
            "kl": kl,
            "delta_mc": request.delta_mc,
            "prior_choices": request.network_choices,
            "attempts": request.attempts,
            "weights_hash": request.network_hash,
            **measured,
        }

    def derived(self, cert: Figures) -> dict[str, Any]:
        confidence = 1 - cert.delta - self.check_confidence(cert.delta, cert.delta_mc)
        found = {"confidence": confidence, **self.empirical(cert)}
        upper = (vars(cert) | found)["empirical_upper"]
        bound = pac_bayes_bound(upper, cert.kl, cert.examples, cert.delta, cert.prior_choices)
        return {**found, "bound": bound, "vote_bound": 1.0 if cert.loss else min(1.0, 2 * bound)}

    def guarantee(self, cert: Record) -> str:
        vote = f"A plurality vote of such draws errs on at most {percent(cert.vote_bound)}. "
        return (
            f"With confidence {percent(cert.confidence, up=False)}, the stochastic network "
            f"{self.loss_of(cert).promise(cert.bound)} new examples from the distribution that the "
            "data was independently drawn from. That network draws its weights afresh for each "
            f"prediction. {'' if cert.loss else vote}The network with the mean weights is not "
            "covered."
        )

    def figures(self, cert: Record) -> dict[str, str]:
        upper, bits = rounded_up(cert.empirical_upper), math.log2(cert.prior_choices)
        return {
            "empirical risk": f"{cert.empirical_risk:.5f}, at most {upper} ({self.how(cert)})",
            "KL": f"{cert.kl:,.1f}, and {bits:.4g} bits for the choice of prior",
        }

    def redo(self, cert: Record, request: Request) -> list[str]:
        network = as_network(request.model)
        with exact_evaluation(network):
            prior = redo_prior(network)
            require(
                old_files.has_hash(network, cert.weights_hash),
                "the weights were changed: their hash is not the certified model's",
            )
            sample, kl = redo_sample(cert, network, request), exact_kl(network)
            tolerance = 1e-6 if old_files.went_through_float32_exp(cert, network) else 1e-10
            require(close(cert.kl, kl, tolerance), f"the KL was changed: the model's is {kl:.4f}")
            risk = self.redo_risk(cert, network, sample, request.progress)
        return [prior, f"the KL is {kl:,.1f}, on {cert.examples:,} examples", risk]
