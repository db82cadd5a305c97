"""Checks a certificate against its model and its data."""

from typing import Any

from torch import nn

from widegauss._utils import checks
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.kind import Kind, VerificationError, close, require
from widegauss.data.examples import as_examples

_NAMES = {
    "bound": "the bound",
    "confidence": "the confidence",
    "empirical_risk": "the empirical risk",
}


def _check_arithmetic(cert: Certificate) -> None:
    try:
        for name in ("examples", "prior_choices", "attempts"):
            checks.whole(name, getattr(cert, name))
        derived = Kind.of(cert.method).derived(cert)
    except (TypeError, ValueError) as error:
        raise VerificationError(f"the certificate was changed: {error}") from None
    for name, found in derived.items():
        recorded = getattr(cert, name)
        pairs = (
            zip(recorded, found, strict=True) if isinstance(found, tuple) else [(recorded, found)]
        )
        for ours, theirs in pairs:
            require(
                close(ours, theirs),
                f"{_NAMES.get(name, name)} was changed: it is {ours:.6f}, but the recorded figures "
                f"give {theirs:.6f}",
            )


def verify(
    cert: Certificate, net: nn.Module, x: Any, y: Any = None, *, progress: bool = False
) -> list[str]:
    """Redoes all that `cert` rests on, and lists what held. Raises VerificationError otherwise.

    A single network's figures are redone exactly. For a stochastic one, fresh draws fail it only if
    their interval and the recorded one, each at level 1e-9, are disjoint. It never changes a bound.
    """
    _check_arithmetic(cert)
    given = as_examples(x, y)
    require(
        given.sha256() == cert.data_hash,
        "the data was changed: its hash is not the certified data's",
    )
    return [
        "the bound follows from the recorded figures",
        "the hashes of the data and the weights match",
        *Kind.of(cert.method).redo(cert, net, given, progress),
    ]
