"""Priors that depend on the data, and pay for it: by a share of the rows, or by log K."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from widegauss._utils import checks
from widegauss.certificates import Certificate, certify, evaluate
from widegauss.certificates.certificate import pac_bayes_bound
from widegauss.data.examples import Examples, as_examples
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network, Standardize, as_network
from widegauss.ops.sampling import Draws, Stream
from widegauss.reference.arguments import seed_tensor
from widegauss.training import History, fit

Options = Mapping[str, Any] | None


@dataclass(frozen=True)
class Certified:
    net: Network
    certificate: Certificate
    history: History


def _untrained(net: nn.Module) -> Network:
    if not isinstance(getattr(net, "module", net), Network):
        raise TypeError(
            f"net is a {type(net).__name__}, but only a WideNet or a DeepNet can record what "
            "its prior saw"
        )
    network = as_network(net)
    network.check_prior()
    with torch.no_grad():
        if network.kl(torch.float64) != 0:
            raise ValueError(
                "net has been trained, on data that is not recorded: start from a new one"
            )
    if len(network.provenance.seen):
        raise ValueError("the prior has already been learned: start from a new network")
    return network


def _fit_scaler(net: Network, examples: Examples) -> Standardize:
    if net.body is not None:
        raise ValueError("standardize applies to a WideNet only")
    with torch.no_grad():
        x = torch.cat(
            [net.head.check_input(net.prepare(net.place(x))) for _, x, _ in examples.batches()]
        ).double()
    scaler, std = Standardize(x.shape[1]).to(net.device, net.dtype), x.std(0, correction=0)
    scaler.shift.copy_(x.mean(0))
    # A column that barely varies in these rows must not blow up in others.
    scaler.scale.copy_(
        torch.where(std > 0, torch.maximum(std, (x - x.mean(0)).abs().amax(0) / 3), 1.0)
    )
    return scaler


def learn_prior(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    share: float = 0.5,
    standardize: bool = False,
    seed: int = 0,
    **training: Any,
) -> Examples:
    """Learns the prior's means on a random `share` of the rows, and returns the rest as a Dataset.

    The split ignores the labels. With `standardize`, a scaler is fitted on the same share.
    `training` goes to `fit`, by default with no KL and the "log" risk. The network records the
    rows, so `certify` leaves them out.
    """
    network = _untrained(net)
    examples = as_examples(x, y, network.out_features)
    taken = math.floor(checks.probability("share", share) * len(examples))
    if taken == 0:
        raise ValueError(
            f"a share of {share} of {len(examples)} examples leaves none for the prior"
        )
    draws = Draws(seed_tensor(seed, torch.device("cpu")), 1)
    order = (
        draws.normals(Stream.SPLIT, 1, len(examples), torch.float64).flatten().argsort(stable=True)
    )
    seen, held_out = (
        examples.subset(rows.sort().values) for rows in (order[:taken], order[taken:])
    )
    # Recorded first, so that an interrupted call leaves nothing unaccounted for.
    network.provenance.record(seen, held_out)
    if standardize:
        network.scaler = _fit_scaler(network, seen)
        network.fixed_seal = network._seal()
    fit(net, seen, **{"objective": None, "risk": "log", "seed": seed, **training})
    for tensor in gaussians(network):
        tensor._adopt_prior(network.provenance.stamp())
    return held_out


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

    `prior`, `posterior` and `certifying` are the options of those three.
    """
    held_out = learn_prior(net, x, y, **(prior or {}))
    history = fit(net, held_out, **{"warmup_epochs": 0, **(posterior or {})})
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
    best: tuple[float, Network, History] | None = None
    for candidate in candidates:
        net = make(**candidate)
        net.provenance.prior_choices *= choices
        examples = net.provenance.unseen(as_examples(x, y, net.out_features))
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
