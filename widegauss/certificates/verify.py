"""Checks a certificate against its model and its data."""

from typing import Any

from torch import nn

from widegauss._utils import checks
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.kind import Kind, Request
from widegauss.certificates.record import VerificationError, close, require
from widegauss.certificates.sample import checked_names
from widegauss.data.examples import as_examples
from widegauss.data.split import group_numbers
from widegauss.data.tensors import REAL_OR_LABELS
from widegauss.data.unseen import Evidence
from widegauss.losses import Bounded, Loss, as_loss
from widegauss.nn.network import unwrapped

_NAMES = {
    "bound": "the bound",
    "confidence": "the confidence",
    "empirical_risk": "the empirical risk",
}


def _check_arithmetic(cert: Certificate) -> None:
    try:
        for name in ("examples", "prior_choices", "attempts"):
            checks.integer(name, getattr(cert, name))
        derived = Kind.of(cert.method).in_units(cert)
        if len(cert.class_bounds) not in (0, len(cert.class_counts)):
            raise ValueError("there is not one bound for each class")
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
        "the loss, the class names, the cautions or the declaration of independence were changed",
    )


def _checked_loss(cert: Certificate, given: Loss | None) -> Loss:
    try:
        recorded = Kind.of(cert.method).loss_of(cert)
    except (TypeError, ValueError) as error:
        raise VerificationError(f"the loss was changed: {error}") from None
    if given is None:
        require(not isinstance(recorded, Bounded), "this loss is your own: pass it again as loss=")
        return recorded
    require(as_loss(given) == recorded, f"the loss was changed: it is {cert.loss or 'the error'}")
    return given


def verify(
    cert: Certificate,
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    progress: bool = False,
    groups: Any = None,
    loss: Loss | None = None,
) -> list[str]:
    """Redoes all that a certificate rests on. It never changes a bound.

    A single network's figures are redone exactly. For a stochastic one, fresh draws fail it only if
    their interval and the recorded one, each at level 1e-9, are disjoint. The audit's guesses
    about the rows are not made again.

    Args:
        cert: the certificate.
        net: the network or module that it covers.
        x, y: the examples that it was issued on, in the same order.
        progress: whether to show a progress bar.
        groups: each row's group, for a certificate that counts groups.
        loss: the `Bounded` loss again, since a certificate holds no code. It knows any other.

    Returns:
        A sentence for each thing that held.

    Raises:
        VerificationError: if something does not hold. The message names it.
    """
    _check_arithmetic(cert)
    _check_notes(cert, net)
    loss = _checked_loss(cert, loss)
    given = as_examples(x, y, REAL_OR_LABELS if cert.loss else None)
    given = given.as_real() if cert.real_targets else given
    require(
        given.sha256() == cert.data_hash,
        "the data was changed: its hash is not the certified data's",
    )
    kind = Kind.of(cert.method)
    if kind.counts_groups:
        require(groups is not None, "this certificate counts groups: pass them as groups=")
        groups = group_numbers(groups, len(given))
    else:
        require(groups is None, "this certificate counts rows, so it does not hold for groups")
    fresh = cert.evidence == Evidence.DECLARED
    request = Request(
        unwrapped(net), given, cert.delta, fresh=fresh, groups=groups, progress=progress, loss=loss
    )
    held = kind.redo(cert, request)
    return [
        "the bound follows from the recorded figures",
        "the hashes of the data and the weights match",
        *held,
    ]
