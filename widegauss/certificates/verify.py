"""Checks a certificate against its model and its data."""

from typing import Any

from torch import nn

from widegauss._utils import checks
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.kind import Kind, VerificationError, close, require
from widegauss.certificates.kinds.grouped import Grouped
from widegauss.certificates.sample import checked_names
from widegauss.data.examples import as_examples
from widegauss.data.groups import group_numbers
from widegauss.nn.network import unwrapped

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


def _check_notes(cert: Certificate, net: nn.Module) -> None:
    try:
        checked_names(cert.class_names or None, len(cert.class_counts), unwrapped(net))
    except ValueError as error:
        raise VerificationError(f"the class names were changed: {error}") from None
    require(
        cert.notes_hash in ("", cert.hash_of_notes()),
        "the class names, or the cautions about dependent rows, were changed",
    )


def verify(
    cert: Certificate,
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    progress: bool = False,
    groups: Any = None,
) -> list[str]:
    """Redoes all that `cert` rests on, and lists what held. Raises VerificationError otherwise.

    A single network's figures are redone exactly. For a stochastic one, fresh draws fail it only if
    their interval and the recorded one, each at level 1e-9, are disjoint. It never changes a bound.
    A certificate for rows in groups needs those `groups`.
    """
    _check_arithmetic(cert)
    _check_notes(cert, net)
    given = as_examples(x, y)
    require(
        given.sha256() == cert.data_hash,
        "the data was changed: its hash is not the certified data's",
    )
    kind = Kind.of(cert.method)
    if not isinstance(kind, Grouped):
        require(groups is None, "this certificate counts rows, so it does not hold for groups")
        held = kind.redo(cert, net, given, progress)
    else:
        require(groups is not None, "this certificate counts groups: pass them as groups=")
        held = kind.redo_in_groups(cert, net, given, group_numbers(groups, len(given)))
    return [
        "the bound follows from the recorded figures",
        "the hashes of the data and the weights match",
        *held,
    ]
