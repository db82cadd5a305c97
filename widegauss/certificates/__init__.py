"""Rigorous bounds on a network's true error."""

from widegauss.audit import DependenceWarning
from widegauss.audit.copies import RepeatsWarning
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.certify import (
    Single,
    certify,
    certify_held_out,
    certify_single,
    evaluate,
)
from widegauss.certificates.record import VerificationError
from widegauss.certificates.redrawing import RedrawWarning
from widegauss.certificates.sample import DeclaredRowsWarning
from widegauss.certificates.verify import verify

__all__ = [
    "Certificate",
    "DeclaredRowsWarning",
    "DependenceWarning",
    "RedrawWarning",
    "RepeatsWarning",
    "Single",
    "VerificationError",
    "certify",
    "certify_held_out",
    "certify_single",
    "evaluate",
    "verify",
]
