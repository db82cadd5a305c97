"""What the certificates of a stochastic network share: PAC-Bayes-kl, given an empirical risk."""

import math
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.guards import check_network, exact_evaluation
from widegauss.certificates.inequalities import pac_bayes_bound
from widegauss.certificates.kind import Kind, VerificationError, close, percent, require, rounded_up
from widegauss.certificates.sample import Sample
from widegauss.data.examples import Examples, as_examples
from widegauss.data.unseen import Evidence
from widegauss.nn.formats import format1, format2
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network, as_network
from widegauss.nn.wide import WideNet


def exact_kl(net: Network) -> float:
    """In float64, rounded up."""
    kl = float(net.kl(torch.float64))
    if not 0 <= kl < math.inf:
        raise ValueError(
            f"the KL is {kl}: the weights hold NaN or infinity, or a deviation is zero"
        )
    return kl * (1 + 1e-10)


def counted_sample(net: Network, given: Examples, *, fresh: bool) -> Sample:
    """Every guard that stands between a network with its data and a certificate."""
    given = as_examples(given, None, net.out_features)
    sample = Sample(given, net.prior.count(given, fresh=fresh), net.out_features)
    check_network(net, sample.examples)
    return sample


def redo_prior(net: Network) -> str:
    try:
        net.check_prior()
    except ValueError as error:
        raise VerificationError(str(error)) from None
    if net.prior.saw_rows:
        return f"the prior is as sealed, and declares {len(net.provenance.seen):,} rows seen"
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


def redo_sample(cert: Certificate, net: Network, given: Examples) -> Sample:
    require(
        cert.prior_choices >= net.prior.choices,
        "prior_choices was changed: the model declares more",
    )
    sample = counted_sample(net, given, fresh=cert.evidence == Evidence.DECLARED)
    sample.require_as_in(cert)
    return sample


class StochasticKind(Kind):
    """A subclass says how the empirical risk is bounded."""

    def spent(self, delta_mc: float) -> float:
        """The part of the confidence that bounding the empirical risk costs."""
        raise NotImplementedError

    def empirical(self, cert: Certificate) -> dict[str, Any]:
        """Those of `empirical_risk` and `empirical_upper` that follow from other fields."""
        return {}

    def how(self, cert: Certificate) -> str:
        raise NotImplementedError

    def redo_risk(self, cert: Certificate, net: Network, sample: Sample, progress: bool) -> str:
        raise NotImplementedError

    def check_confidence(self, delta: float, delta_mc: float) -> float:
        """Returns `spent`."""
        total = checks.probability("delta", delta) + (spent := self.spent(delta_mc))
        if total >= 1:
            raise ValueError(f"delta + delta_mc is {total:g}, which leaves no confidence")
        return spent

    def derived(self, cert: Certificate) -> dict[str, Any]:
        confidence = 1 - cert.delta - self.check_confidence(cert.delta, cert.delta_mc)
        found = {"confidence": confidence, **self.empirical(cert)}
        upper = found.get("empirical_upper", cert.empirical_upper)
        bound = pac_bayes_bound(upper, cert.kl, cert.examples, cert.delta, cert.prior_choices)
        return {**found, "bound": bound, "vote_bound": min(1.0, 2 * bound)}

    def guarantee(self, cert: Certificate) -> str:
        return (
            f"With confidence {percent(cert.confidence, up=False)}, the stochastic network errs on "
            f"at most {percent(cert.bound)} of new examples from the distribution that the data "
            "was independently drawn from. That network draws its weights afresh for each "
            f"prediction. A plurality vote of such draws errs on at most "
            f"{percent(cert.vote_bound)}. The network with the mean weights is not covered."
        )

    def figures(self, cert: Certificate) -> dict[str, str]:
        upper, bits = rounded_up(cert.empirical_upper), math.log2(cert.prior_choices)
        return {
            "empirical risk": f"{cert.empirical_risk:.5f}, at most {upper} ({self.how(cert)})",
            "KL": f"{cert.kl:,.1f}, and {bits:.4g} bits for the choice of prior",
        }

    def redo(self, cert: Certificate, net: nn.Module, given: Examples, progress: bool) -> list[str]:
        network = as_network(net)
        with exact_evaluation(network):
            prior = redo_prior(network)
            require(
                any(each.weights_hash(network) == cert.weights_hash for each in (format2, format1)),
                "the weights were changed: their hash is not the certified model's",
            )
            sample, kl = redo_sample(cert, network, given), exact_kl(network)
            tolerance = 1e-6 if went_through_float32_exp(cert, network) else 1e-10
            require(close(cert.kl, kl, tolerance), f"the KL was changed: the model's is {kl:.4f}")
            risk = self.redo_risk(cert, network, sample, progress)
        return [prior, f"the KL is {kl:,.1f}, on {cert.examples:,} examples", risk]


def went_through_float32_exp(cert: Certificate, net: Network) -> bool:
    """Format 1 took learned deviations so, and that exp's last bit differs between devices."""
    learned = any(tensor.log_std_ratio is not None for tensor in gaussians(net))
    return learned and cert.weights_hash == format1.weights_hash(net)
